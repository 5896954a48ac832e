"""The network between a client and a server, on loopback, served by a thread of its own."""

import asyncio
import contextlib
import threading

import sqlalchemy as sa


class Relay:
    """Use it as a context manager. `target` is the port that new connections are led to."""

    def __init__(self, server):
        self.server, self.target, self.round_trip = server, server.port, 0.0
        self.bytes_a_second = None
        self.opens_after = 0.0
        """Seconds for which a new connection is held up, as a cancel or a login may be."""
        self._writers, self._hung = set(), set()

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)))
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()

    def url(self, *driver):
        url = sa.make_url(self.server.url(*driver)).set(port=self.port)
        return url.render_as_string(hide_password=False)

    def hang(self):
        """The open connections carry nothing more, not even that one end has closed."""
        self._hung |= self._writers.copy()

    def drop_connections(self):
        self._loop.call_soon_threadsafe(self._drop)

    def _drop(self):
        for writer in self._writers:
            writer.transport.abort()
        self._writers = set()

    async def _serve(self, ready):
        self._loop, self._over = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        ready.set()
        await self._over.wait()
        server.close()
        await asyncio.sleep(0.01)
        self._drop()
        await asyncio.sleep(0.01)

    async def _join(self, reader, writer):
        self._writers.add(writer)
        if self.target is None:  # It hangs from the start.
            return
        await asyncio.sleep(self.opens_after)
        try:
            answers, requests = await asyncio.open_connection("127.0.0.1", self.target)
        except OSError:
            self._close(writer)
            return
        self._writers.add(requests)
        await asyncio.gather(self._pass(reader, requests), self._pass(answers, writer))
        for each in (writer, requests):  # Both ends have closed, so nobody can tell any more.
            self._close(each)

    def _close(self, writer):
        self._writers.discard(writer)
        self._hung.discard(writer)
        writer.close()

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(65_536):
                if self.round_trip:
                    await asyncio.sleep(self.round_trip / 2)
                if self.bytes_a_second:
                    await asyncio.sleep(len(data) / self.bytes_a_second)
                if writer not in self._hung:
                    writer.write(data)
        if writer not in self._hung:
            self._close(writer)
