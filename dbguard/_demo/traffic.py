"""Open-loop traffic: each request is sent when it is due, however the earlier ones are faring."""

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp

IN_TIME = 0.25
"""Seconds within which an answer feels prompt."""


@dataclass(frozen=True)
class Stream:
    """Requests that arrive at random, `rate` a second on average, from `start` until `end`."""

    name: str
    rate: float
    path: Callable[[random.Random], str]
    method: str = "GET"
    start: float = 0.0
    end: float = math.inf
    options: Callable[[random.Random], dict[str, Any]] = lambda _: {}
    """Makes keyword arguments for aiohttp's `request`, such as `headers`."""


@dataclass(frozen=True)
class Result:
    name: str
    due: float
    """Seconds since the traffic began."""
    seconds: float
    """The time from when the request was due, so a client that falls behind hides no delay."""
    status: int
    """0 if there was no answer."""
    degraded: str

    @property
    def in_time(self) -> bool:
        return 200 <= self.status < 300 and self.seconds <= IN_TIME


class Traffic:
    def __init__(self, addresses: Sequence[str], timeout: float) -> None:
        self.addresses = addresses
        """Requests go to each in turn, as from a load balancer."""
        self._turns = itertools.count()
        self.results: list[Result] = []
        self.began = monotonic()
        self.session = aiohttp.ClientSession(
            headers={"host": "shop"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=timeout),
        )

    async def run(self, streams: Sequence[Stream], seconds: float, seed: int) -> None:
        chance = random.Random(seed)
        plan = []
        for stream in streams:
            due = stream.start
            while (due := due + chance.expovariate(stream.rate)) < min(seconds, stream.end):
                plan.append((due, stream, stream.path(chance), stream.options(chance)))
        plan.sort(key=lambda request: request[0])
        self.began = monotonic()
        async with asyncio.TaskGroup() as requests:
            for due, stream, path, options in plan:
                await self.until(due)
                requests.create_task(self.send(stream.name, stream.method, path, due, **options))

    async def run_and_leave(self, streams: Sequence[Stream], seconds: float, seed: int) -> None:
        """Like `run`, but at the end hang up on the requests that can no longer be in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds + 2 * IN_TIME):
                await self.run(streams, seconds, seed)

    async def until(self, due: float) -> None:
        if (early := self.began + due - monotonic()) > 0:
            await asyncio.sleep(early)

    async def send_to_all(self, method: str, path: str) -> None:
        """Send a request to every address. Its results have no name, so nobody counts them."""
        for address in self.addresses:
            await self.send("", method, path, monotonic() - self.began, address)

    async def send(
        self, name: str, method: str, path: str, due: float, address: str = "", **options: Any
    ) -> None:
        address = address or self.addresses[next(self._turns) % len(self.addresses)]
        status, degraded = 0, ""
        try:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with self.session.request(method, address + path, **options) as response:
                    await response.read()
                status, degraded = response.status, response.headers.get("x-dbguard", "")
        finally:
            self.results.append(Result(name, due, monotonic() - self.began - due, status, degraded))
