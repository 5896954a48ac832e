"""Lets the door and a fallback read a request's body as well as the app."""

from collections import deque

from starlette.types import Message, Receive, Scope

LARGEST_KEPT = 1 << 20
"""The most bytes of an error response, or of a request body, that are kept in memory."""
LARGEST_PEEKED = 4096
"""The most bytes of a JSON body that are read at the door, where parsing delays everybody."""


class Recorder:
    """Stands for `receive`. With `keeps`, it remembers what the app has read, for `replay`."""

    def __init__(self, receive: Receive, *, keeps: bool) -> None:
        self._receive, self._keeps = receive, keeps
        self._unread: deque[Message] = deque()
        self._read: deque[Message] = deque()
        self._size = 0

    async def __call__(self) -> Message:
        message = self._unread.popleft() if self._unread else await self._receive()
        if self._keeps:
            self._size += 1 + len(message.get("body", b""))
            if self._size <= LARGEST_KEPT:
                self._read.append(message)
        return message

    async def peek(self, scope: Scope) -> bytes:
        """Return the first part of a small JSON body, and leave it for the app to read."""
        headers = dict(map(tuple, scope["headers"]))
        length = headers.get(b"content-length", b"")
        small = length.isdigit() and len(length) < 10 and 0 < int(length) <= LARGEST_PEEKED
        # Reading would tell a client that sent `Expect` to go on, which is for the app to decide.
        if not small or b"json" not in headers.get(b"content-type", b"") or b"expect" in headers:
            return b""
        self._unread.append(message := await self._receive())
        return bytes(message.get("body", b"")[:LARGEST_PEEKED])

    async def replay(self) -> Message:
        if self._size > LARGEST_KEPT:
            return {"type": "http.disconnect"}
        kept = self._read or self._unread
        return kept.popleft() if kept else await self._receive()
