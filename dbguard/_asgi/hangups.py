"""Notices that a client has left. ASGI reports that only to code that calls `receive`."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from starlette.types import Message, Receive

from dbguard._core.waiting import spawn

MOST_AHEAD = 2
"""The most messages that are read before the app asks: one for a body, one for the disconnect."""


class Inbox:
    """Hands the app every message, in order, whether or not it was read ahead."""

    def __init__(self, receive: Receive, on_disconnect: Callable[[], None]) -> None:
        self._receive, self._on_disconnect = receive, on_disconnect
        self._ahead: deque[Message] = deque()
        self._turn = asyncio.Lock()
        self._listening: asyncio.Task[None] | None = None
        self._disconnected = False

    async def receive(self) -> Message:
        if not self._ahead:
            async with self._turn:
                if not self._ahead:
                    return await self._next()
        return self._ahead.popleft()

    def listen(self) -> None:
        self._listening = self._listening or spawn(self._read_ahead())

    def close(self) -> None:
        if self._listening is not None:
            self._listening.cancel()

    async def _read_ahead(self) -> None:
        with contextlib.suppress(Exception):  # The app will get the error too, if it receives.
            while len(self._ahead) < MOST_AHEAD and not self._disconnected:
                async with self._turn:
                    self._ahead.append(await self._next())

    async def _next(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._disconnected = True
            self._on_disconnect()
        return message
