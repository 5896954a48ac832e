"""Lets dbguard read a request's messages, without taking any from the app."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from starlette.types import Message, Receive, Scope

from dbguard._core.waiting import spawn

LARGEST_KEPT = 1 << 20
"""The most bytes of a request's body that are kept for a fallback function."""
LARGEST_PEEKED = 4096
"""The most bytes of a JSON body that are read at the door, where parsing delays everybody."""
MOST_AHEAD = 2
"""The most messages that are read before the app asks: one for a body, one for the disconnect."""


class Inbox:
    """Stands for `receive`, and hands on every message in order, whether or not it was read ahead.

    With `keeps`, it remembers the messages for `replay`.
    """

    def __init__(self, receive: Receive, *, keeps: bool = False) -> None:
        self._receive, self._keeps = receive, keeps
        self._ahead: deque[Message] = deque()
        self._kept: deque[Message] = deque()
        self._size = 0
        self._turn = asyncio.Lock()
        self._listening: asyncio.Task[None] | None = None
        self._disconnected = False

    async def __call__(self) -> Message:
        if not self._ahead:
            await self._read_ahead(1)
        message = self._ahead.popleft()
        if self._keeps:
            self._size += 1 + len(message.get("body", b""))
            if self._size <= LARGEST_KEPT:
                self._kept.append(message)
        return message

    async def replay(self) -> Message:
        if self._size > LARGEST_KEPT:
            return {"type": "http.disconnect"}
        self._keeps = False
        return self._kept.popleft() if self._kept else await self()

    async def peek(self, scope: Scope) -> bytes:
        """Return the first part of a small JSON body, and leave it for the app to read."""
        headers = dict(map(tuple, scope["headers"]))
        length = headers.get(b"content-length", b"")
        small = length.isdigit() and len(length) < 10 and 0 < int(length) <= LARGEST_PEEKED
        # Reading would tell a client that sent `Expect` to go on, which is for the app to decide.
        if not small or b"json" not in headers.get(b"content-type", b"") or b"expect" in headers:
            return b""
        await self._read_ahead(1)
        return bytes(self._ahead[0].get("body", b"")[:LARGEST_PEEKED])

    def listen(self, on_disconnect: Callable[[], None]) -> None:
        """Watch for the client to leave, which ASGI reports only to code that calls `receive`."""
        self._listening = self._listening or spawn(self._listen(on_disconnect))

    def close(self) -> None:
        if self._listening is not None:
            self._listening.cancel()

    async def _listen(self, on_disconnect: Callable[[], None]) -> None:
        with contextlib.suppress(Exception):  # The app will get the error too, if it receives.
            while len(self._ahead) < MOST_AHEAD and not self._disconnected:
                await self._read_ahead(len(self._ahead) + 1)
        if self._disconnected:
            on_disconnect()

    async def _read_ahead(self, wanted: int) -> None:
        async with self._turn:
            if len(self._ahead) < wanted:
                self._ahead.append(message := await self._receive())
                self._disconnected |= message["type"] == "http.disconnect"
