"""What leaves a lane in place of a refusal, once its work may have had effects."""

from sqlalchemy import exc


class PoolInterrupted(RuntimeError, exc.TimeoutError):
    """The work could not go on, because the pool had no connection for it."""


class DatabaseInterrupted(RuntimeError, exc.OperationalError):
    """The work could not go on, because the database failed it."""

    def __init__(self, message: str, orig: BaseException | None) -> None:
        exc.OperationalError.__init__(self, None, None, orig)  # type: ignore[arg-type]
        self.args = (message,)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.orig)


def interrupted(message: str, refusal: BaseException) -> RuntimeError:
    """The same SQLAlchemy error as `refusal`, but no `Overloaded`, which invites another try."""
    if isinstance(refusal, exc.OperationalError):
        return DatabaseInterrupted(message, refusal.orig)
    return (PoolInterrupted if isinstance(refusal, exc.TimeoutError) else RuntimeError)(message)
