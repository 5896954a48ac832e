"""The exception that callers see, and how its consequences are recognised."""

from typing import Literal

Reason = Literal[
    "timeout",
    "breaker",
    "full",
    "unreachable",
    "deadline",
    "cancelled",
    "gone",
    "hot-row",
    "stopped",
    "skipped",
]

_MARK = "_dbguard_overload"


class Overloaded(Exception):
    """Raised in place of a database connection.

    It is not a SQLAlchemy error, so an app's handler for those does not swallow it.

    Attributes:
        reason: ``timeout`` (waited too long), ``breaker`` (a breaker is open), ``full`` (could
            not wait at all), ``unreachable`` (no answer from the database), ``deadline``
            (a statement or a load ran too long), ``cancelled`` (a slow read made room for
            others), ``gone`` (its client has left),
            ``stopped`` (a job's run must end) or ``skipped`` (a call of a job, or a degraded
            lane, was not run).
        retry_after: Seconds after which another attempt makes sense.
    """

    def __init__(
        self,
        message: str = "The database is overloaded.",
        reason: Reason = "full",
        retry_after: float = 1.0,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after


def copy_of(refusal: Overloaded) -> Overloaded:
    """Copy a refusal without its traceback, to keep on a request or raise to another caller."""
    return Overloaded(str(refusal), refusal.reason)


def mark(error: BaseException) -> None:
    """Note that a driver's `error` means overload or outage."""
    setattr(error, _MARK, True)


def caused_by_overload(error: BaseException, seen: frozenset[int] = frozenset()) -> bool:
    """Whether `error` is a refusal or a marked error, or was raised while handling one."""
    link: BaseException | None = error
    while link is not None and id(link) not in seen:  # A group can be its own member's context.
        seen = seen | {id(link)}
        if isinstance(link, Overloaded) or getattr(link, _MARK, False):
            return True
        if isinstance(link, BaseExceptionGroup):
            return all(caused_by_overload(member, seen) for member in link.exceptions)
        link = link.__cause__ or link.__context__
    return False
