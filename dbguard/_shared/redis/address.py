"""Opens connections of dbguard's own to the server that a URL or a client points to.

A user's client is only read for its settings. Its default time-outs and retries would turn a frozen
Redis into an outage and repeat writes, and an asyncio client belongs to one event loop.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import MovedError
from redis.retry import Retry

ANSWERS_WITHIN = 0.15
"""Seconds after which a Redis that has not answered a command counts as unavailable."""
CONNECTS_WITHIN = 0.5
LONGEST_TIMEOUT = 2.0
"""A user's `socket_timeout` up to this many seconds is used in place of `ANSWERS_WITHIN`.

A longer one, such as redis-py's default, would hold every miss up while Redis is frozen.
"""

_KEPT = {"host", "port", "path", "db", "username", "password", "credential_provider", "client_name"}
"""The settings that are copied from the user's URL or client."""
_TLS = {
    name for name in inspect.signature(redis.SSLConnection).parameters if name.startswith("ssl")
}


@dataclass(frozen=True, repr=False)
class _Server:
    kind: Any
    settings: dict[str, Any]
    timeout: float

    @classmethod
    def of(cls, kind: Any, settings: dict[str, Any]) -> "_Server":
        kinds = {each.__name__ for each in getattr(kind, "__mro__", ())}
        if "SSLConnection" in kinds or settings.get("ssl"):
            kind, kept = redis.SSLConnection, _KEPT | _TLS
        elif "UnixDomainSocketConnection" in kinds:
            kind, kept = redis.UnixDomainSocketConnection, _KEPT
        else:
            kind, kept = redis.Connection, _KEPT
        given = settings.get("socket_timeout") or math.inf
        timeout = given if given <= LONGEST_TIMEOUT else ANSWERS_WITHIN
        return cls(kind, {name: each for name, each in settings.items() if name in kept}, timeout)

    @classmethod
    def of_client(cls, client: Any) -> "_Server":
        pool = client.connection_pool
        return cls.of(pool.connection_class, pool.connection_kwargs)

    def at(self, host: str, port: int) -> "_Server":
        return _Server(self.kind, {**self.settings, "host": host, "port": int(port)}, self.timeout)

    def connect(self, blocks_for: float = 0.0) -> Any:
        return self.kind(
            **self.settings,
            socket_timeout=self.timeout + blocks_for,
            socket_connect_timeout=max(CONNECTS_WITHIN, self.timeout),
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )


def command(connection: Any, *arguments: object) -> Any:
    connection.send_command(*arguments)
    return connection.read_response()


class Address:
    def __init__(self, target: Any) -> None:
        self._sentinels: list[_Server] = []
        self._others: list[_Server] = []
        """A cluster's nodes, as last listed."""
        self._service = ""
        self._remap: Any = None
        if isinstance(target, str):
            self._servers = [_from_url(target)]
        elif hasattr(target, "nodes_manager"):
            manager = target.nodes_manager
            settings = manager.connection_kwargs
            server = _Server.of(settings.get("connection_class"), settings)
            nodes = [*manager.startup_nodes.values(), *manager.nodes_cache.values()]
            self._servers = [server.at(node.host, node.port) for node in nodes]
            self._remap = manager.address_remap
        elif isinstance(target, redis.Redis | redis.asyncio.Redis):
            self._servers = [_Server.of_client(target)]
            pool: Any = target.connection_pool
            if hasattr(pool, "sentinel_manager"):
                self._service = pool.service_name
                self._sentinels = list(map(_Server.of_client, pool.sentinel_manager.sentinels))
        else:
            raise TypeError(
                "redis must be a URL or a redis-py client (for Sentinel, the result of "
                f"master_for), not {type(target).__name__}"
            )
        self.timeout = self._servers[0].timeout

    def connect(self, key: str, blocks_for: float = 0.0) -> Any:
        """A connection to the server that holds `key`."""
        failure: Exception = redis.ConnectionError("No sentinel named a master")
        for server in self._candidates():
            try:
                try:
                    connection = _holding(server, key, blocks_for)
                except MovedError as moved:
                    connection = _holding(self._node(server, *moved.node_addr), key, blocks_for)
                if not (blocks_for or self._sentinels):
                    self._list_nodes(server, connection)
                return connection
            except (redis.RedisError, OSError) as error:
                failure = error
        raise failure

    def _node(self, server: _Server, host: str, port: int) -> _Server:
        host, port = self._remap((host, port)) if self._remap else (host, port)
        return server.at(host or server.settings["host"], port)

    def _list_nodes(self, server: _Server, connection: Any) -> None:
        """Remember a cluster's other nodes, in case the node that the user named fails."""
        try:
            slots = command(connection, "CLUSTER", "SLOTS")
        except redis.ResponseError:  # The server is not part of a cluster.
            return
        found = {((host or b"").decode(), port) for each in slots for host, port, *_ in each[2:]}
        self._others = [self._node(server, *address) for address in sorted(found)]

    def _candidates(self) -> Iterator[_Server]:
        if not self._sentinels:
            yield from (*self._servers, *self._others)
        for sentinel in self._sentinels:
            connection, master = sentinel.connect(), None
            with contextlib.suppress(redis.RedisError, OSError):
                master = command(connection, "SENTINEL", "get-master-addr-by-name", self._service)
            connection.disconnect()
            if master:
                yield self._servers[0].at(master[0].decode(), master[1])


def _holding(server: _Server, key: str, blocks_for: float) -> Any:
    connection = server.connect(blocks_for)
    try:
        command(connection, "EXISTS", key)  # In a cluster, the wrong node raises `MovedError`.
    except BaseException:
        connection.disconnect()
        raise
    return connection


def _from_url(url: str) -> _Server:
    scheme, separator, rest = url.strip().partition("://")
    try:
        settings = parse_url(scheme.lower() + separator + rest)  # type: ignore[no-untyped-call]
    except ValueError:
        # The URL may hold a password, so neither it nor the parser's words are repeated.
        raise ValueError(
            "redis must be a URL such as redis://host:6379/0, rediss://host or unix:///path"
        ) from None
    return _Server.of(settings.get("connection_class"), settings)
