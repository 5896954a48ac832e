"""The diagnosis as a function of several workers' reports."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from dbguard._monitoring.diagnosis import Setting, diagnose
from dbguard._monitoring.report import Doing, EngineView, Report, Subject, Work
from dbguard._monitoring.snapshot import Blocker, Inside


def load(*, pressed=True, **demands):
    works = [
        Work(Subject("route", name), [name], demand, True, True, 1, 1.0, Doing("sql", name))
        for name, demand in demands.items()
    ]
    return EngineView("shop", 10, 10, 0, 20, works, sum(demands.values()), pressed, pressed)


def test_a_calm_workers_slow_work_explains_anothers_queue():
    reports = [Report("web", [load(page=1)]), Report("tasks", [load(pressed=False, export=30)])]
    assert diagnose(reports, Setting(), 0)[0].culprit == "export"


def test_a_sign_in_that_slow_routes_share_is_not_their_culprit():
    seen = load(pay=20, ship=18)
    for work in seen.works:
        work.doing = Doing("idle", taken_at="auth.py:7")
    found = diagnose([Report("web", [seen])], Setting(), 0)[0]
    assert (found.kind, found.culprit, found.taken_at) == ("idle", "pay", "auth.py:7")


@given(st.lists(st.tuples(*[st.floats(20, 30)] * 4), min_size=2, max_size=20))
def test_workers_agree_on_one_of_two_equal_culprits_and_keep_to_it(rounds):
    reports, named = [Report("one"), Report("two")], set()
    for now, (a, b, c, d) in enumerate(rounds):
        reports[0].views, reports[1].views = [load(x=a, y=b)], [load(x=c, y=d)]
        for _ in reports:
            found, reports[0].verdict = diagnose(reports, Setting(), now)
            named.add(found.culprit)
            reports.reverse()
    assert len(named) == 1


def test_long_statements_that_no_worker_has_sent_are_another_programs():
    seen = replace(load(page=12), inside=Inside([], 20, 0, [], "", own_slow=20), delayed=True)
    for sent, kind in ((2, "saturated"), (18, "slow-sql")):
        reports = [Report("one", [replace(seen, long_statements=sent)])]
        assert diagnose(reports, Setting(), 0)[0].kind == kind


def test_a_lock_says_what_the_role_cannot_see_and_its_queue_is_no_culprit():
    blocker = Blocker(None, "", "", None, None, "stock", None, 9, 2.0, False, 9)
    inside = Inside([blocker], 9, 0, [], "Switch track_activities on.")
    locked = replace(load(victim=30), inside=inside, blocked_for=1)
    found, verdict = diagnose([Report("one", [locked])], Setting(), 0)
    assert (found.kind, found.remedies, "track_activities" in found.advice) == ("lock", [], True)
    found, _ = diagnose([Report("one", [load(victim=30)], verdict)], Setting(), 1)
    assert (found.kind, found.sentence.startswith("The lock has ended")) == ("lock", True)
