"""Finds every engine of the process, at its next checkout."""

from collections.abc import Callable

from sqlalchemy.engine import Engine
from sqlalchemy.pool import PoolProxiedConnection

_adopters: list[Callable[[Engine], None]] = []


def adopt_all(adopt: Callable[[Engine], None]) -> Callable[[], None]:
    """Call `adopt` before each checkout of any engine, until the returned function is called."""
    if _adopters:
        raise ValueError("attach_all() was already called on another Guard; close() that one first")
    # SQLAlchemy has no event for a new engine, nor for the moment before a checkout.
    raw_connection = Engine.raw_connection

    def adopting(self: Engine) -> PoolProxiedConnection:
        if "connect" not in self.pool.__dict__:
            adopt(self)
        return raw_connection(self)

    def stop() -> None:
        Engine.raw_connection = raw_connection  # type: ignore[method-assign]
        _adopters.clear()

    Engine.raw_connection = adopting  # type: ignore[method-assign]
    _adopters.append(adopt)
    return stop
