"""A checkout that did not get its permit at once."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

from dbguard._admission import refusals, threads
from dbguard._admission.admission import Admission
from dbguard._admission.lane import Permit, Waiter
from dbguard._core.context import BACKGROUND, OUTSIDE, RequestContext
from dbguard._core.errors import Overloaded, copy_of
from dbguard._core.policy import Tier
from dbguard._core.waiting import Parker, ThreadParker

BLOCKING_POLLS = 1000
RESPONSE_POLLS = 10


async def wait(
    admission: Admission,
    request: RequestContext | None,
    owner: int,
    task_id: int,
    parker: Parker | None,
) -> Permit:
    """The request may move on meanwhile, and the checkout then asks again in its new lane."""
    request = request or OUTSIDE
    while True:
        lane, refusable, began = request.lane, request.refusable, admission.clock()
        blocked = partial(_blocked, request) if type(parker) is ThreadParker else None
        try:
            permit = await admission.wait(request, owner, task_id, parker, while_waiting=blocked)
            if parker is None:
                await _block(admission, permit)
        except Overloaded as refusal:
            if lane is BACKGROUND or refusals.abandoned(request):
                raise
            if request.lane is lane and request.refusable is refusable:
                await refuse(admission, request, refusal, parker)
            continue
        finally:
            request.queued += admission.clock() - began
        if request.lane is lane or lane.tier is not Tier.CRITICAL:
            return permit
        admission.unused(permit, None)  # It may be one of the reserve.


async def spare_the_reserve(
    admission: Admission, request: RequestContext, task_id: int, parker: Parker | None
) -> Permit | None:
    """A critical request's task may outlast it, unless it is seen to be awaited. So it takes a
    shared connection if there is one, and otherwise gives the request a moment to end."""
    for _ in range(RESPONSE_POLLS):
        if parker is None or request.lane.tier is not Tier.CRITICAL or refusals.is_awaited(request):
            break
        if permit := admission.take_shared(request.route_state.after.lane, request.owner, task_id):
            return permit
        await parker.park(refusals.POLL)
    return None


async def refuse(
    admission: Admission, request: RequestContext, refusal: Overloaded, parker: Parker | None
) -> None:
    """Raises `refusal`, unless the checkout is to try again."""
    request.route_state.breaker = admission.refuses
    final = not (request.lane.sheddable and request.refusable)
    if final or await refusals.deliver(
        request, refusal, parker, partial(_busy, admission, request)
    ):
        request.fail(copy_of(refusal))
        raise refusal


async def _block(admission: Admission, permit: Permit) -> None:
    """Stop the event loop for a moment, as the pool would, rather than leave work half done."""
    scheduler, parker = admission.gate.scheduler, ThreadParker()
    for _ in range(BLOCKING_POLLS):
        if scheduler.in_use() <= scheduler.capacity:
            return
        await parker.park(0.001)
    admission.unused(permit, None)
    raise Overloaded(
        f"{permit.lane.spec.name} cannot block the event loop any longer. "
        "Use `def`, or an AsyncEngine."
    )


def _busy(admission: Admission, request: RequestContext) -> bool:
    own = (0, id(request.task))
    return any(p.running and p.task_id in own for p in admission.permits(request.owner))


@contextlib.contextmanager
def _blocked(request: RequestContext, waiter: Waiter) -> Iterator[None]:
    """Brackets the time that a thread spends waiting at the gate."""
    thread, queue = threading.get_ident(), request.thread_queue or request.route_state.after
    queue.threaded = True
    if waiter.blamed is None:
        queue.blocked.add(thread)
    elif request.inside:  # The lane's other callers are not to wait for this one.
        request.leave()
    try:
        with threads.replaced(request.lane.name, essential=request.urgent):
            yield
    finally:
        queue.blocked.discard(thread)
