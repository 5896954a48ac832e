"""The network between an app and its database, on loopback."""

import asyncio
import contextlib

from dbguard._demo.server import free_port


class Relay:
    def __init__(self, target):
        self.port, self.round_trip = free_port(), 0.0
        self._target, self._writers = target, []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", self.port)

    async def __aexit__(self, *_):
        self._server.close()
        self.drop_connections()

    def drop_connections(self):
        while self._writers:
            self._writers.pop().close()

    async def _join(self, reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers += writer, requests
        await asyncio.gather(self._pass(reader, requests), self._pass(answers, writer))

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError, RuntimeError), contextlib.closing(writer):
            while data := await reader.read(65_536):
                if self.round_trip:
                    await asyncio.sleep(self.round_trip / 2)
                writer.write(data)
