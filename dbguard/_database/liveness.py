"""Tells a dead connection from a long statement, by what a new connection sees."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from dbguard._core.policy import SLOW

MISSES = 2
"""Looks in a row that must miss a call's statement. One miss may come while the answer travels."""
MISSES_ALONE = 8
"""The misses needed when no other call confirms the loss, and the call's session is unknown."""


@dataclass(frozen=True, slots=True)
class View:
    """The sessions of the app's own role, at one moment."""

    server: str
    role: str
    replica: bool
    known: frozenset[int]
    busy: frozenset[int]


@dataclass(eq=False)
class Peer:
    """What is at the other end of one connection."""

    opened: float
    session: int | None = None
    server: str = ""
    """The server's identity. Empty behind a pooler, where each transaction may change session."""
    role: str = ""
    replica: bool = False
    answered: float = -math.inf
    doubted: bool = False
    """Connections of the same age were found dead, and this one has not answered since."""


@dataclass(eq=False, slots=True)
class Call:
    """One call on a connection that is waiting for the server's answer."""

    peer: Peer
    since: float
    quick: bool
    """Calls of this kind are usually quick."""
    trivial: bool = False
    """The call, such as a ping, is too simple to take long on a working connection."""
    awaits: bool | None = None
    """Whether the socket has sent everything and received nothing since, or None if unknown.

    An idle session alone proves nothing: it is also idle while parameters or rows are in transit.
    """
    candidates: frozenset[int] | None = None
    """The sessions that were busy at every look, one of which may be running this call."""
    misses: int = 0


def dead(calls: Collection[Call], peers: Collection[Peer], view: View, began: float) -> list[Call]:
    """Return the calls that will never be answered. All were waiting when the look `began`.

    This also sets `doubted` on the `peers` that may have died with them.
    """
    for call in calls:
        call.misses = 0 if _may_be_running(call, peers, view) else call.misses + 1
    lost = [call for call in calls if call.misses >= MISSES]
    sure = [call for call in lost if call.awaits and not _out_of_sight(call, peers, view)]
    borne_out = len(sure) > 1 and any(call.quick for call in sure)
    found = [
        call
        for call in calls
        if (_is_listed_by(view, call.peer) and call.peer.session not in view.known)
        or (call in lost and call.trivial)
        or (call in sure and (borne_out or (call.quick and call.misses >= MISSES_ALONE)))
        or (call in sure and _is_listed_by(view, call.peer))
    ]
    if found:
        servers, since = {call.peer.server for call in found}, max(call.since for call in found)
        for peer in peers:
            silent = peer.opened < min(since + SLOW, began) and peer.answered < since + SLOW
            peer.doubted |= silent and peer.server in {"", *servers}
    return [call for call in calls if call in found or (call in lost and call.peer.doubted)]


def _is_listed_by(view: View, peer: Peer) -> bool:
    return (peer.server, peer.role) == (view.server, view.role)


def _may_be_running(call: Call, peers: Collection[Peer], view: View) -> bool:
    peer = call.peer
    if call.awaits is False or peer.role not in ("", view.role):
        return True
    if peer.server == view.server:
        return peer.session in view.busy
    if peer.server:
        return any(p.server == peer.server and p.answered > call.since + SLOW for p in peers)
    # The look started after the call and got through the pooler's queue, so the call did too.
    call.candidates = view.busy if call.candidates is None else call.candidates & view.busy
    return bool(call.candidates)


def _out_of_sight(call: Call, peers: Collection[Peer], view: View) -> bool:
    """Whether the call's address may lead to several servers, such as a set of replicas."""
    if call.peer.server == view.server:
        return False
    both = call.peer.server and any(
        p.server == view.server and p.opened < call.since for p in peers
    )
    return bool(both) or view.replica or any(peer.replica for peer in peers if not peer.doubted)
