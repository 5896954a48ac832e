"""How a checkout gets its slot when none was kept for it and the gate is not clear."""

from dbguard._admission.admission import Admission
from dbguard._admission.hold import LASTING, TICK
from dbguard._admission.permit import Slot
from dbguard._core.context import OUTSIDE, RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import Tier
from dbguard._core.waiting import Parker, ThreadParker, run_blocking


async def wait(
    admission: Admission, slot: Slot, request: RequestContext, task_id: int, parker: Parker | None
) -> Slot:
    """Return a slot with which to go to the pool, or raise `Overloaded`.

    `parker` is None for sync code on the event loop. If the request changes lane while it waits,
    or may no longer be refused, it asks again.
    """

    def unchanged() -> bool:
        lost_right = slot.refusable and (request.patient or not request.refusable)
        return request.lane is slot.lane.spec and not lost_right

    while slot.stage != "running":
        _describe(admission, slot, request, task_id)
        try:
            if not admission.flags.enforcing:
                slot.can_wait = parker is not None
                admission.ask(slot, request)
                return slot
            if parker is None:
                return _without_waiting(admission, slot, request)
            if await admission.wait(slot, request, parker, unchanged):
                return slot
        except Overloaded as refusal:
            if parker is None or unchanged():
                if request is not OUTSIDE:
                    request.fail(copy_of(refusal))
                raise
        slot = admission.take(request.lane, slot.owner, request)
    return slot


async def spare_the_reserve(admission: Admission, parker: Parker) -> None:
    """Give a critical request a moment to answer, before a task that it has started checks out.

    If the request does not await that task, the task is then background work.
    """
    gate = admission.gate
    if admission.flags.enforcing and (
        gate.waiting or len(gate.running) >= gate.capacity - gate.reserve
    ):
        await parker.park(TICK)


def _describe(admission: Admission, slot: Slot, request: RequestContext, task_id: int) -> None:
    tier = slot.lane.spec.tier
    # While the database cannot be reached, the checkout would fail here in any case.
    declared = tier is Tier.PROTECTED or not admission.gate.breaker.closed
    slot.refusable = declared and request.can_refuse(task_id)
    begun = request.checkouts or request.admitted or not request.refusable
    slot.underway = bool(begun) and tier is not Tier.BACKGROUND


def _without_waiting(admission: Admission, slot: Slot, request: RequestContext) -> Slot:
    """Take any connection that is not in use, even one that is kept for another request."""
    gate, others = admission.gate, [each for each in admission.slots() if not each.idle]
    if len(others) < gate.capacity and not slot.refusable:
        with admission.locked() as now:
            gate.force(slot, now)
        return slot
    # Only a thread can return a connection while the loop is blocked. The pool would wait for that.
    if not slot.refusable and any(not (each.permit and each.permit.task_id) for each in others):
        until = admission.clock() + LASTING
        flow = admission.wait(slot, request, ThreadParker(), lambda: admission.clock() < until)
        if run_blocking(flow):
            return slot
        raise Overloaded(
            f"{slot.lane.spec.name} cannot block the event loop any longer. "
            "Use `def`, or an AsyncEngine."
        )
    slot.can_wait = False
    admission.ask(slot, request)
    if slot.stage != "running":
        raise copy_of(slot.refusal or Overloaded())
    return slot
