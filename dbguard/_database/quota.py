"""Each worker's part of the budget for costly work, worked out from what all have posted."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class Claim(NamedTuple):
    running: int
    wanted: int
    since: float
    """When it joined the line of workers that want more, by the store's clock."""
    budget: float
    """What this worker, by its own judgement, would let the whole fleet run."""

    def encode(self) -> bytes:
        return b"%d %d %.3f %.0f" % self

    @classmethod
    def decode(cls, posted: bytes) -> "Claim":
        running, wanted, since, budget = posted.split()
        return cls(int(running), int(wanted), float(since), float(budget))


def quota(budget: float, claims: Mapping[str, Claim], worker: str) -> float:
    """How many costly holds `worker` may have. All workers deal the free places out alike."""
    if budget == math.inf:
        return math.inf
    free, dealt = budget - sum(each.running for each in claims.values()), 0
    line = sorted((each.since, name, each.wanted) for name, each in claims.items() if each.wanted)
    while line and free > 0:
        dealt += any(name == worker for _, name, _ in line[: int(free)])
        free -= len(line)
        line = [(since, name, wanted - 1) for since, name, wanted in line if wanted > 1]
    running = claims[worker].running if worker in claims else 0
    if dealt:
        return running + dealt
    # Beyond its fair part, a worker must get in line again for each hold.
    return min(running, budget // max(1, sum(bool(x.running or x.wanted) for x in claims.values())))
