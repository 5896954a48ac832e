"""Frees a connection of another engine, when the server allows no more."""

from functools import partial
from typing import TYPE_CHECKING

from dbguard._admission.hold import LASTING
from dbguard._core.policy import SLOW
from dbguard._core.waiting import Signal
from dbguard._database import pools

if TYPE_CHECKING:
    from dbguard._database.hooks import Hooks

SESSION_ENDS = 0.005
"""Seconds that a server gets to end the session of a connection that has been closed."""


def rivals(own: "Hooks", engines: list["Hooks"], error: BaseException) -> list["Hooks"]:
    """The other engines whose connections count towards the limit that `error` is about."""
    by_user = "for role" in str(error) or "max_user_connections" in str(error)
    by_database = "for database" in str(error)

    def limit_of(hooks: "Hooks") -> object:
        url = hooks.url
        server = url.host, url.query.get("host"), url.port
        return server, by_user and url.username, by_database and url.database

    limit = limit_of(own)
    return [each for each in engines if each is not own and limit_of(each) == limit]


def give_up_idle(own: "Hooks", others: list["Hooks"], now: float) -> bool:
    """Close the idle connections of the least recently used of `others`. False if none has any."""
    # Closing needs the other engine's event loop, which may be blocked, or gone for good.
    due = (x for x in others if x.freed_at < max(x.health.answered_at, now - LASTING))
    idle = [each for each in due if each.server.links.idle()]
    other = min(idle, key=lambda each: max(each.health.answered_at, each.freed_at), default=None)
    if other is None or (engine := other.engine()) is None:
        return False
    other.freed_at, closed, errands = now, Signal(), own.server.errands
    other.server.errands.start("close", partial(pools.close_idle, engine.pool), closed.set)
    errands.wait(closed.wait(errands.parker(), SLOW))
    errands.wait(errands.parker().park(SESSION_ENDS))
    return True
