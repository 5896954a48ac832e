"""The exception that callers see, and how its consequences are recognised."""

import copy
from typing import Any, Literal

from sqlalchemy import exc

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


class Overloaded(exc.DontWrapMixin, Exception):
    """Raised in place of a database connection, or of a statement's result.

    A refusal is also the error that the app would have met without dbguard, so the app's own
    handlers catch it: SQLAlchemy's ``TimeoutError`` for a full pool, and its ``OperationalError``
    for an unreachable database or a stopped statement. The reason chooses which, as an error's
    number does for ``OSError``. Work that is ``stopped`` or ``skipped`` gets neither.

    Attributes:
        reason: ``timeout`` (waited too long), ``breaker`` (a breaker is open), ``full`` (could
            not wait at all), ``unreachable`` (no answer from the database), ``deadline``
            (a statement or a load ran too long), ``cancelled`` (a slow read made room for
            others), ``gone`` (its client has left),
            ``stopped`` (a job's run must end) or ``skipped`` (a call of a job, or a degraded
            lane, was not run).
        retry_after: Seconds after which another attempt makes sense.
    """

    def __new__(cls, message: str = "", reason: Reason = "full", retry_after: float = 1.0) -> Any:
        return super().__new__(_KINDS.get(reason, cls) if cls is Overloaded else cls)

    def __init__(
        self,
        message: str = "The database is overloaded.",
        reason: Reason = "full",
        retry_after: float = 1.0,
    ) -> None:
        self.args = (message,)
        self.reason = reason
        self.retry_after = retry_after

    def __str__(self) -> str:
        return Exception.__str__(self)  # SQLAlchemy's would add a link to its own manual.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reason, self.retry_after)


class PoolOverloaded(Overloaded, exc.TimeoutError):
    """A refusal where the pool would have timed out."""


class DatabaseOverloaded(Overloaded, exc.OperationalError):
    """A refusal where the driver would have failed. It has no statement and no parameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.orig, self.detail = _NoDriverError(str(self)), []


class ConnectionOverloaded(DatabaseOverloaded, ConnectionRefusedError):
    """A refusal where asyncpg would have failed to connect. SQLAlchemy does not wrap that error."""


class _NoDriverError(Exception):
    """Stands in for the driver's error, since apps read the code of an `OperationalError` there."""

    sqlstate = pgcode = errno = None


_KINDS: dict[Reason, type[Overloaded]] = {
    **dict.fromkeys(("timeout", "breaker", "full", "gone", "hot-row"), PoolOverloaded),
    **dict.fromkeys(("unreachable", "deadline", "cancelled"), DatabaseOverloaded),
}


def copy_of(refusal: Overloaded) -> Overloaded:
    """Copy a refusal without its traceback, to keep on a request or raise to another caller."""
    return copy.copy(refusal)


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
