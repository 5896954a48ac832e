"""Ways to reach Redis, and ways for it to fail."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import redis
import redis.asyncio
from pybreaker import CircuitBreakerListener

from dbguard import Guard, Overloaded
from dbguard._core.waiting import TaskParker, ThreadParker, run_blocking
from dbguard._shared.redis.address import Address
from tests.ports import free_port, reserved_port
from tests.servers import Redis, Sentinel
from tests.support import in_request, settled, until

pytestmark = pytest.mark.real_time


def away(guard):
    return guard._components.store.away


def is_unsure(guard):
    store = guard._components.store
    return store.away or store.deaf or store.settling


def random_value(guard, **options):
    return guard.cached(60, tags="item:{n}", **options)(lambda n: os.urandom(8))


async def shares_and_invalidates(guards, functions, n=1):
    await until(lambda: not any(map(is_unsure, guards)))
    value = functions[0](n)
    assert functions[1](n) == value
    await guards[0].ainvalidate(f"item:{n}")
    await until(lambda: functions[1](n) != value)
    assert functions[0](n) == functions[1](n)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("dbguard._shared.redis.address.ANSWERS_WITHIN", 2.0)


@pytest.fixture
def pair(new_guard):
    def new(target):
        guards = [new_guard(redis=target) for _ in range(2)]
        return guards, [random_value(guard) for guard in guards]

    return new


@pytest.mark.usefixtures("patient", "shared_redis")
@pytest.mark.parametrize(
    "target",
    [
        lambda s: f" REDIS://:secret@127.0.0.1:{s.port}/3?decode_responses=true ",
        lambda s: f"unix://:secret@{s.folder}/socket?db=3",
        lambda s: redis.Redis("127.0.0.1", s.port, db=3, password="secret", decode_responses=True),
        lambda s: redis.asyncio.Redis(host="127.0.0.1", port=s.port, db=3, password="secret"),
    ],
)
@pytest.mark.server
async def test_urls_and_clients(pair, target):
    with Redis("requirepass secret", "unixsocket socket") as server:
        await shares_and_invalidates(*pair(target(server)))
        with redis.Redis("127.0.0.1", server.port, db=3, password="secret") as client:
            assert client.keys("{dbguard:default}:1:entry:*")


@pytest.mark.parametrize("target", ["localhost", "http://:hunter2@x", "redis://:hunter2@x:y", 6379])
def test_a_bad_target_is_named_without_its_password(target):
    with pytest.raises((TypeError, ValueError), match="redis must be a URL") as raised:
        Guard(redis=target)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("target", "seconds"),
    [
        ("redis://host", 0.15),
        ("redis://host?socket_timeout=0.8", 0.8),
        (redis.Redis(), 0.15),
        (redis.asyncio.Redis(socket_timeout=0.05), 0.05),
        (redis.Redis(socket_timeout=60), 0.15),
    ],
)
def test_a_users_short_timeout_is_kept(target, seconds):
    assert Address(target).timeout == seconds


async def test_a_slow_redis_is_used_if_the_users_timeout_allows(pair, redis_server):
    guards, (here, there) = pair(f"{redis_server.url()}?socket_timeout=1.9")
    value = here(1)
    there(2)
    redis_server.execute("CLIENT", "PAUSE", 400)
    assert (there(1), away(guards[1])) == (value, False)


@pytest.fixture(scope="module")
def cluster(shared_redis):
    with contextlib.ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [
            stack.enter_context(Redis("cluster-enabled yes", f"cluster-port {b}")) for b in buses
        ]
        for number, node in enumerate(nodes):
            node.execute("CLUSTER", "ADDSLOTS", *range(16384)[number * 5462 :][:5462])
            node.execute("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        for node in nodes:
            asyncio.run(until(lambda n=node: b"state:ok" in n.execute("CLUSTER", "INFO")))
        yield nodes


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("node", [0, 1, 2])
async def test_cluster(pair, cluster, node):
    address = {"host": "127.0.0.1", "port": cluster[node].port}
    with redis.RedisCluster(**address, decode_responses=True) as client:
        target = (cluster[node].url(), client, redis.asyncio.RedisCluster(**address))[node]
        await shares_and_invalidates(*pair(target), n=node)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("module", [redis, redis.asyncio])
@pytest.mark.usefixtures("shared_redis")
async def test_sentinel_and_its_failover(pair, module):
    with Sentinel() as servers:
        guards, functions = pair(servers.client(module))
        await shares_and_invalidates(guards, functions)
        servers.master.kill()
        await until(lambda: all(map(away, guards)))
        await shares_and_invalidates(guards, functions, n=2)


class States(CircuitBreakerListener):
    def __init__(self):
        self.seen = []

    def state_change(self, cb, old_state, new_state):
        self.seen.append((cb.name, new_state.name))


@pytest.mark.parametrize(("fault", "cure"), [("kill", "start"), ("freeze", "thaw")])
async def test_a_dead_redis_costs_one_wait_and_misses_no_invalidation(
    pair, redis_server, fault, cure, caplog
):
    guards, (here, there) = pair(redis_server.url())
    guards[0].add_listener(states := States())
    await shares_and_invalidates(guards, (here, there))
    old = here(1)
    getattr(redis_server, fault)()
    untagged = guards[0].cached(60)(lambda: os.urandom(8))
    assert untagged() == untagged()
    assert away(guards[0])
    assert guards[0]._components.store.get("key").ended  # At once, without waiting.
    with pytest.raises(ConnectionError, match="no worker has heard"):
        await guards[0].ainvalidate("item:1")
    assert here(1) != old
    await until(lambda: "cannot hear invalidations" in caplog.text and there(1) != old)
    getattr(redis_server, cure)()
    await shares_and_invalidates(guards, (here, there), n=3)
    assert old not in (there(1), pair(redis_server.url())[1][0](1))
    await until(lambda: not redis_server.execute("KEYS", "*:lease:*"))
    assert (states.seen[0], states.seen[-1]) == (("redis", "open"), ("redis", "closed"))
    assert "Redis is unavailable" in caplog.text


async def test_it_works_with_no_redis_from_the_start(new_guard):
    guard = new_guard(redis=f"redis://127.0.0.1:{free_port()}")
    untagged, tagged = guard.cached(60)(lambda: os.urandom(8)), random_value(guard)
    assert untagged() == untagged()
    await until(lambda: tagged(1) != tagged(1))  # It would not hear of an invalidation.


async def test_without_redis_each_worker_keeps_to_its_share(new_guard, redis_server, style):
    guards = [new_guard(redis=redis_server.url()) for _ in range(3)]
    workers = [in_request(g, style.cached(g, lambda n: n, limit=6, fallback=-1)) for g in guards]
    for worker in workers:
        await worker(-2)
    await until(lambda: guards[0]._components.store.workers == 3)
    redis_server.kill()
    style.go.clear()
    calls = [asyncio.create_task(workers[0](n)) for n in range(20)]
    await until(lambda: sum(call.done() for call in calls) >= 18 and style.loads >= 3)
    assert style.loads == 1 + 2
    style.go.set()
    await settled(*guards)


async def test_too_many_unsent_invalidations_become_one_of_everything(pair, redis_server):
    guards, (here, there) = pair(redis_server.url())
    await shares_and_invalidates(guards, (here, there))
    old = there(1)
    redis_server.freeze()
    here(2)
    with pytest.raises(ConnectionError):
        guards[0].invalidate("item:1", *map(str, range(110_000)))
    assert len(guards[0]._components.store._unsent) == 1000
    redis_server.thaw()
    await shares_and_invalidates(guards, (here, there), n=3)
    assert there(1) != old


@pytest.mark.usefixtures("patient")
async def test_flushall_leaves_workers_their_copies(new_guard, redis_server):
    guard, loads = new_guard(redis=redis_server.url()), []

    @functools.partial(in_request, guard)
    @guard.cached(60, stale=600, tags="a")
    async def page():
        loads.append(1)
        if len(loads) > 1:
            raise Overloaded
        return "real"

    await page()
    redis_server.execute("FLUSHALL")
    redis_server.execute("SCRIPT", "FLUSH")
    # News may have been lost, so the copy is loaded again, but it stays as the stale one.
    async with asyncio.timeout(30):
        while len(loads) < 3:
            assert await page() == "real"
            await asyncio.sleep(0.01)


@pytest.mark.usefixtures("patient")
async def test_a_full_redis_still_invalidates_and_caps(pair, new_guard, redis_server, style):
    guards, (here, there) = pair(redis_server.url())
    old = here(1)
    assert there(1) == old
    redis_server.execute("CONFIG", "SET", "maxmemory", 1)
    await guards[0].ainvalidate("item:1")
    await until(lambda: there(1) != old)
    assert here(2) == here(2)
    workers = [in_request(g, style.cached(g, lambda m: m, limit=1, fallback=-1)) for g in guards]
    style.go.clear()
    first = asyncio.create_task(workers[0](1))
    await until(lambda: style.loads)
    assert (await workers[1](2), style.loads) == (-1, 1)
    style.go.set()
    await first
    assert not any(map(away, guards))


@pytest.mark.usefixtures("patient")
async def test_a_restored_snapshot_does_not_bring_invalidated_entries_back(pair, redis_server):
    guards, (here, there) = pair(redis_server.url())
    old = here(1)
    there(2)
    redis_server.execute("SAVE")
    await guards[0].ainvalidate("item:1")
    await until(lambda: guards[1]._components.cache.memory._invalidated)
    redis_server.kill()
    await until(lambda: all(map(away, guards)))
    redis_server.start()
    await until(lambda: not any(map(away, guards)))
    assert there(1) != old


SCRIPT = """
import sys, dbguard, sqlalchemy.orm
guard = dbguard.Guard(redis=sys.argv[1])
with sqlalchemy.orm.Session() as db, db.begin():
    guard.invalidate_on_commit(db, "item:1")
"""


@pytest.mark.usefixtures("patient")
async def test_a_script_that_exits_at_once_still_invalidates(new_guard, redis_server):
    value = random_value(new_guard(redis=redis_server.url()))
    old = value(1)
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", SCRIPT, redis_server.url()])
    await until(lambda: value(1) != old)


async def test_close_leaves_no_thread(new_guard, redis_server):
    random_value(guard := new_guard(redis=redis_server.url()))(1)
    guard.close()
    await until(lambda: not any(t.name.startswith("dbguard") for t in threading.enumerate()))
    assert not redis_server.execute("KEYS", "*:followers")


@pytest.mark.usefixtures("patient")
async def test_commands_keep_their_order_whoever_sends_them(new_guard, shared_redis):
    link, lock = new_guard(redis=shared_redis.url())._components.store.link, threading.Lock()
    shared_redis.execute("DEL", "count")
    places = itertools.count(1)

    async def count(parker):
        for _ in range(200):
            with lock:
                place = next(places)
                command = link.enqueue(int, "INCR", "count")
            assert await command.result(parker) == place

    threads = [asyncio.to_thread(run_blocking, count(ThreadParker())) for _ in range(3)]
    await asyncio.gather(*threads, count(TaskParker()))
    assert next(places) == 801


@pytest.mark.usefixtures("patient")
async def test_a_caller_that_is_interrupted_leaves_no_reply_for_the_next(
    pair, shared_redis, monkeypatch
):
    shared_redis.execute("FLUSHALL")
    guards, functions = pair(shared_redis.url())
    await shares_and_invalidates(guards, functions)
    read, caller = redis.Connection.read_response, threading.current_thread()

    def interrupted(connection):
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        return read(connection)

    with monkeypatch.context() as patch:
        patch.setattr(redis.Connection, "read_response", interrupted)
        with pytest.raises(KeyboardInterrupt):
            list(map(functions[0], range(100, 200)))
    await shares_and_invalidates(guards, functions, 2)


@pytest.mark.usefixtures("patient", "shared_redis")
async def test_a_cluster_carries_on_when_the_node_that_was_given_fails(pair):
    with contextlib.ExitStack() as stack:
        buses = [stack.enter_context(reserved_port()) for _ in range(2)]
        quick = ("cluster-enabled yes", "repl-diskless-sync-delay 0")
        first, second = (stack.enter_context(Redis(*quick, f"cluster-port {b}")) for b in buses)
        first.execute("CLUSTER", "ADDSLOTS", *range(16384))
        second.execute("CLUSTER", "MEET", "127.0.0.1", first.port, buses[0])
        name = first.execute("CLUSTER", "MYID")
        await until(lambda: name in second.execute("CLUSTER", "NODES"))
        second.execute("CLUSTER", "REPLICATE", name)
        await until(lambda: str(second.port) in str(first.execute("CLUSTER", "SLOTS")))
        await until(lambda: b"state:ok" in first.execute("CLUSTER", "INFO"))
        await shares_and_invalidates(*(both := pair(first.url())))
        first.kill()
        await until(lambda: all(map(away, both[0])))
        second.execute("CLUSTER", "FAILOVER", "TAKEOVER")
        await shares_and_invalidates(*both, n=2)


def documented_user(server, *more):
    manual = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
    rule = re.search(r"^ACL SETUSER .*?(?=```)", manual, re.MULTILINE | re.DOTALL)[0]
    server.execute(*rule.split(), *more)
    return f"redis://dbguard:PASSWORD@127.0.0.1:{server.port}"


def test_the_manual_lists_every_command_of_the_scripts():
    root = Path(__file__).parents[2]
    scripts = "".join(path.read_text() for path in root.glob("dbguard/_shared/redis/*.lua"))
    listed = re.findall(r"\+(\w+)", (root / "docs/deploying.md").read_text())
    assert set(re.findall(r"call\('(\w+)'", scripts)) <= set(map(str.upper, listed))


@pytest.mark.usefixtures("patient")
async def test_a_user_with_the_documented_rights(pair, redis_server):
    guards, functions = pair(documented_user(redis_server))
    await shares_and_invalidates(guards, functions)
    for guard in guards:
        guard.job("tidy")(lambda: None)()
    await until(lambda: len(guards[0].snapshot(fleet=True).workers) == 2)
    assert redis_server.execute("ACL", "LOG") == []


@pytest.mark.parametrize(
    ("lack", "said"),
    [
        ("-time", "run TIME"),
        ("-evalsha", "run EVALSHA"),
        ("-hset", "run HSET"),
        ("-mget", "run MGET"),
        ("resetkeys", "use"),
    ],
)
async def test_a_missing_right_is_named(new_guard, redis_server, caplog, lack, said):
    random_value(new_guard(redis=documented_user(redis_server, lack)))(1)
    await until(lambda: f"its user may not {said}" in caplog.text)
    assert "PASSWORD" not in caplog.text
