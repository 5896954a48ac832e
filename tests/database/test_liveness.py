"""Dead connections, told from long statements."""

from hypothesis import given
from hypothesis import strategies as st

from dbguard._database.liveness import MISSES, MISSES_ALONE, Call, Peer, View, dead

flags = st.booleans()


def view(server="old", *, known=(), busy=(), replica=False):
    return View(server, "", replica, frozenset({*known, *busy}), frozenset(busy))


def after_looks(count, calls, seen):
    peers = [call.peer for call in calls]
    return [dead(calls, peers, seen, 11 + look) for look in range(count)][-1]


@given(st.lists(st.tuples(flags, flags, flags, flags), min_size=1, max_size=8), flags)
def test_a_statement_that_the_server_runs_is_never_dead(kinds, pooled):
    calls = [
        Call(Peer(0, session, "" if pooled else "old"), 10, quick, trivial, awaits)
        for session, (quick, trivial, awaits, _) in enumerate(kinds)
    ]
    running = [call for call, (*_, runs) in zip(calls, kinds, strict=True) if runs]
    seen = view(known=range(len(calls)), busy=[call.peer.session for call in running])
    assert not set(after_looks(20, calls, seen)) & set(running)


def test_two_quick_statements_bear_each_other_out_and_then_condemn_a_slow_one():
    calls = [Call(Peer(0, n, "old"), 10, quick=n < 2, awaits=n < 2 or None) for n in range(3)]
    assert after_looks(MISSES - 1, calls, view("new")) == []
    assert after_looks(1, calls, view("new")) == calls


def test_one_alone_needs_longer_where_its_session_cannot_be_named():
    named, pooled = (Call(Peer(0, 1, server), 10, True, awaits=True) for server in ("old", ""))
    assert after_looks(MISSES, [named], view(known=[1])) == [named]
    assert after_looks(MISSES_ALONE - 1, [pooled], view(known=[1])) == []
    assert after_looks(1, [pooled], view(known=[1])) == [pooled]


def test_a_transfer_is_not_dead_nor_is_a_session_of_another_role():
    calls = [Call(Peer(0, n, "old"), 10, quick=True, awaits=False) for n in range(2)]
    calls += [Call(Peer(0, n, "old", "former"), 10, quick=True, awaits=True) for n in (8, 9)]
    assert after_looks(100, calls, view(known=[0, 1])) == []


def test_among_replicas_only_a_trivial_statement_is_evidence():
    calls = [Call(Peer(0, n, "old", replica=True), 10, quick=True, awaits=True) for n in range(3)]
    assert after_looks(100, calls, view("another", replica=True)) == []
    calls[0].trivial = True
    assert after_looks(1, calls, view("another", replica=True)) == calls


def test_behind_a_pooler_the_statements_of_others_hide_nothing_for_long():
    calls = [Call(Peer(0), 10, quick=True, awaits=True) for _ in range(2)]
    assert after_looks(5, calls, view(busy=[1, 2])) == []
    assert after_looks(MISSES, calls, view(busy=[3])) == calls
