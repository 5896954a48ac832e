"""What readings of a primary and its replica say, in a modelled pair."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dbguard._database.lag import GIVES_UP_AFTER, MOST_MARKS, Mark, Progress
from dbguard._database.servers.mysql import _position


def read(progress, at, written, replayed, sent=None, whole=None):
    sent = written if sent is None else sent
    positions = ({"log": each} for each in (written, sent, sent if whole is None else whole))
    progress.of_primary(Mark(at, *positions, at - 0.6, progress.begun))
    progress.of_replica(at, {"log": replayed})


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=40))
def test_all_that_was_written_by_the_time_that_it_names_has_been_replayed(steps):
    progress, history, replayed = Progress(2), [0], 0
    for at, (writes, replays) in enumerate(steps, 1):
        history.append(history[-1] + writes)
        read(progress, at, history[-1], replayed := min(history[-1], replayed + replays))
        assert history[int(max(0, progress.replayed_until))] <= replayed
        oldest = next((then for then, total in enumerate(history) if total > replayed), at)
        assert progress.seconds(at) == at - oldest


def test_what_is_never_sent_or_is_sent_in_part_is_no_lag():
    progress = Progress(1)
    for at in range(10):
        read(progress, at, written=120, sent=100, replayed=100)
    assert (progress.seconds(9), progress.replayed_until) == (0, pytest.approx(8.4))
    for at in range(10, 20):
        read(progress, at, written=220, sent=200, whole=150, replayed=190)
    assert (progress.seconds(19), progress.replayed_until) == (0, pytest.approx(8.4))


@pytest.mark.parametrize("faster", [1.5, 4, 10])
def test_a_paced_writer_keeps_lag_low_and_the_replica_busy(faster):
    """Each of its transactions takes 5 ms to replay. Those of requests take no time at all."""
    progress, log, replayed, worst = Progress(1), [], 0, 0
    for step in range(1, 600):
        for _ in range(int(10 * faster)):
            if not progress.is_behind(step / 20):
                progress.begun += 1
                log.append(1)
        log += [0] * 50
        budget = 10
        while replayed < len(log) and budget >= log[replayed]:
            budget, replayed = budget - log[replayed], replayed + 1
        read(progress, step / 20, len(log), replayed)
        worst = max(worst, progress.seconds(step / 20))
    assert worst < 2
    assert sum(log[:replayed]) > 0.9 * 10 * step


def test_nobody_waits_for_a_replica_that_is_stuck_or_silent():
    progress = Progress(1)
    read(progress, 0, 1, 0)
    read(progress, 2, 2, 0)
    assert (progress.is_behind(2), progress.is_behind(6)) == (True, False)
    for step in range(2 * MOST_MARKS):
        read(progress, now := GIVES_UP_AFTER + 2 + step, 3 + step, 0)
    assert (progress.is_behind(now), progress.seconds(now)) == (False, now)
    assert len(progress._marks) <= MOST_MARKS
    read(progress, now, 5000, 1)
    assert progress.is_behind(now)


def test_what_a_failover_has_lost_is_no_lag():
    progress = Progress(1)
    read(progress, 0, 100, 50)
    read(progress, 9, 60, 60)
    assert progress.seconds(9) == 0


def test_gtids_are_read_with_their_gaps():
    assert _position("0-1-17,3-2-4") == {"0": 17, "3": 4}
    assert _position(b"a-b:1-5:7,\nc-d:tag:2-3") == {"a-b:1": 5, "a-b:7": 1, "c-d:tag:2": 2}
    assert _position("") == {}
