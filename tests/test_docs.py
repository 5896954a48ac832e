"""The manual's examples do what it says, its links resolve, and its reference is complete."""

import argparse
import asyncio
import contextlib
import contextvars
import dataclasses
import inspect
import re
import shlex
import sys
import types
import typing
from pathlib import Path

import pytest
import sqlalchemy as sa
from fastapi import FastAPI

import dbguard
from dbguard import Guard, Overloaded, Snapshot, testing
from dbguard._cli import _parser
from tests.ports import free_port
from tests.support import client, lifespan, until

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for pattern in ("README.md", "CHANGELOG.md", "integrations/README.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
}
REFERENCE = PAGES["docs/reference.md"]
CHECKED = set()


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def checks(page):
    """Marks a test that runs all the Python examples of a page, and gives them to it."""
    CHECKED.add(page)
    return pytest.mark.parametrize("examples", [blocks(page)], ids=[page])


@pytest.fixture
def run(monkeypatch, tmp_path, sqlite_connections):
    """Runs examples as one module, in an empty folder."""
    monkeypatch.setenv("DBGUARD_TOKEN", "letmein")
    monkeypatch.chdir(tmp_path)

    def run(*examples, name="main", **given):
        module = types.ModuleType(name)
        vars(module).update(given)
        monkeypatch.setitem(sys.modules, name, module)
        exec("\n".join(examples), vars(module))
        if name == "main":
            pool = module.engine.pool
            sa.event.listen(pool, "connect", lambda new, _: sqlite_connections.append(new))
            cleanup.callback(module.engine.dispose)
            cleanup.callback(module.guard.close)
        return module

    with contextlib.ExitStack() as cleanup:
        yield run


@contextlib.asynccontextmanager
async def serving(app):
    async with lifespan(app), client(app, "http://127.0.0.1:8000") as http:
        yield http


def degraded(response):
    return response.headers.get("x-dbguard"), response.json()


def is_hit(response):
    return response.headers["cache-status"].startswith("dbguard; hit")


SHOP, SHOP_TESTS = blocks("docs/getting-started.md")


def test_every_page_with_an_example_has_a_test():
    assert {page for page in PAGES if blocks(page)} == CHECKED


@checks("README.md")
async def test_the_five_lines(examples, run, sync_engine):
    app, engine = FastAPI(), sync_engine()
    for add, path in ((app.post, "/orders"), (app.get, "/feed/{city}")):
        add(path)(lambda: engine.connect().close() or "real")
    main = run(*examples, app=app, engine=engine)
    async with serving(app) as http:
        await http.get("/feed/oslo")
        with testing.exhausted(main.guard):
            assert degraded(await http.post("/orders")) == (None, "real")
            assert degraded(await http.get("/feed/oslo")) == (None, "real")
            assert degraded(await http.get("/feed/rome")) == ("fallback", {"items": []})


@checks("docs/deploying.md")
async def test_the_probe_passes_in_an_overload_and_fails_once_leaks_fill_the_pool(examples, run):
    main, done, leaked = run(*examples[1:]), asyncio.Event(), []

    async def slow():
        with main.engine.connect():
            await done.wait()

    async def leak():
        leaked.append(main.engine.connect())

    main.app.get("/slow")(slow)
    for number in range(5):
        main.app.get(f"/leak/{number}")(leak)
    async with serving(main.app) as http:
        overload = asyncio.gather(*(http.get("/slow") for _ in range(20)))
        await asyncio.sleep(5)
        assert (await http.get("/alive")).status_code == 200
        done.set()
        await overload
        for number in range(5):
            await http.get(f"/leak/{number}")
        await asyncio.sleep(1)
        assert (await http.get("/alive")).status_code == 503
    for connection in leaked:
        connection.close()


@checks("docs/replicas.md")
def test_a_replica_is_attached(examples, run):
    with contextlib.closing(run(*examples, name="replicas").guard) as guard:
        assert [engine.name for engine in guard.snapshot().engines] == ["shop", "replica"]


@checks("docs/getting-started.md")
async def test_getting_started(examples, run):
    async with serving(run(examples[0]).app) as http:
        assert (await http.post("/orders")).json() == "ordered"
        assert (await http.get("/sales")).json() == {"orders": 1}
        assert is_hit(await http.get("/sales"))
        assert (await http.get("/status/")).is_success
    [line] = re.findall(r"taken at: main.py:(\d+)", PAGES["docs/getting-started.md"])
    assert SHOP.splitlines()[int(line) - 1].strip() == "with engine.connect():"


@checks("docs/routes.md")
async def test_routes(examples, run):
    main = run(*examples)
    async with serving(main.app) as http:
        assert (await http.get("/banners")).json() == ["Summer sale"]
        assert (await http.get("/offers/oslo")).json()["offers"] == ["Two for one"]
        assert (await http.get("/reports/sales")).json() == [42]
        lanes = {lane.name: lane for lane in main.guard.snapshot().lanes}
        assert lanes["GET /reports/sales"].limit == 2

        [pool] = main.guard.snapshot().engines
        with contextlib.ExitStack() as other_work:
            for _ in range(pool.capacity - pool.reserve):
                other_work.enter_context(main.engine.connect())
            assert degraded(await http.post("/orders")) == (None, ["ordered"])
            other_work.enter_context(main.engine.connect())  # Or the reserve might be lent.
            account = asyncio.create_task(http.get("/account"))
            assert degraded(await http.get("/banners")) == ("fallback", [])
            assert (await http.get("/offers/oslo")).json() == {"city": "oslo", "offers": []}
            assert not account.done()
        assert degraded(await account) == (None, ["Your account"])

        main.guard.controls.degrade(caller="acme")
        assert (await http.get("/account", headers={"x-tenant": "acme"})).status_code == 503
        assert (await http.get("/account", headers={"x-tenant": "other"})).is_success


@checks("docs/caching.md")
async def test_caching(examples, run):
    main, tea = run(*examples), {"name": "Tea", "city": "oslo"}
    async with serving(main.app) as http:
        await until(lambda: main.product_ids.ready)
        assert not is_hit(await http.get("/feed/oslo"))
        assert is_hit(await http.get("/feed/oslo"))
        assert (await http.get("/products/7")).status_code == 404

        assert (await http.post("/products/7", json=tea)).is_success
        assert (await http.get("/feed/oslo")).json() == ["Tea"]
        assert (await http.get("/products/7")).json() == tea

        with testing.exhausted(main.guard):
            assert degraded(await http.get("/products/7")) == (None, tea)
            testing.advance(main.guard, 61)
            assert degraded(await http.get("/products/7")) == ("stale", tea)
            assert degraded(await http.get("/feed/oslo")) == ("stale", ["Tea"])
            testing.advance(main.guard, 3600)
            assert degraded(await http.get("/feed/oslo")) == ("fallback", [])
    assert main.greeting() == "Welcome to main"
    main.tenant.set("north")
    assert main.greeting() == "Welcome to north"
    assert main.guard.snapshot().cache.uncached == {}


@checks("docs/jobs-and-lanes.md")
async def test_a_job_warms_the_cache(examples, run):
    main = run(*examples[:2])
    async with serving(main.app) as http:
        await until(lambda: any(job.counts.get("succeeded") for job in main.guard.snapshot().jobs))
        first = await http.get("/feed/oslo")
        assert is_hit(first)
        assert first.json() == "News from oslo"


@checks("docs/jobs-and-lanes.md")
def test_calls_of_a_job_that_is_running(examples, run):
    main, overlapping = run(*examples[:2]), []

    def call(city):
        return contextvars.Context().run(main.rebuild_index, city)

    @sa.event.listens_for(main.engine, "before_execute", once=True)
    def call_again_during_the_run(*_):
        overlapping.append(call("oslo"))
        with pytest.raises(Overloaded) as refusal:
            call("rome")
        overlapping.append(refusal.value.reason)

    assert call("oslo") == "Rebuilt oslo"
    assert overlapping == [None, "skipped"]


@checks("docs/jobs-and-lanes.md")
def test_lanes(examples, run, capsys):
    main = run(*examples[2:])
    assert examples[2].endswith(f"# {capsys.readouterr().out}")
    assert {lane.name: lane.limit for lane in main.guard.snapshot().lanes}["export"] == 2
    with testing.exhausted(main.guard):
        assert (main.export(), main.search("acme")) == ("exported", [])


def test_testing(run):
    run(SHOP)
    module = run(SHOP_TESTS, name="test_main")
    tests = [each for name, each in vars(module).items() if name.startswith("test_")]
    assert tests
    for test in tests:
        testing.reset(module.guard)  # As the fixture does, which has tests of its own.
        test()


@checks("docs/deploying.md")
async def test_the_shop_serves_while_its_redis_is_down(examples, run):
    line = examples[0].replace(":6379", f":{free_port()}")  # Not a Redis that may be running here.
    main = run(SHOP.replace("guard = Guard(engine)\n", line))
    async with serving(main.app) as http:
        assert degraded(await http.get("/sales")) == (None, {"orders": 0})
        assert is_hit(await http.get("/sales"))
        assert main.guard.snapshot().cache.redis == "away"


@checks("docs/operating.md")
async def test_operating(examples, run):
    mount, *others = examples
    assert mount in SHOP
    main = run(SHOP, *others)
    async with serving(main.app) as http:
        assert (await http.get("/report")).status_code == 503
        assert 'outcome="refused",route="GET /report"' in (await http.get("/metrics")).text
        testing.advance(main.guard, 15 * 60 + 1)
        assert main.guard.snapshot().controls == []


@pytest.mark.parametrize("page", [page for page in PAGES if "dbguard " in str(blocks(page, "sh"))])
def test_the_commands_in_examples_are_valid(page, monkeypatch):
    monkeypatch.setenv("DBGUARD_URL", "http://127.0.0.1:8000/status")
    monkeypatch.setenv("DBGUARD_TOKEN", "letmein")
    for command in re.findall(r"^dbguard ([^#>\n]*)", "".join(blocks(page, "sh")), re.MULTILINE):
        _parser().parse_args(shlex.split(command))


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(PAGES[page]))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in PAGES["README.md"]] == ["README.md"]


def section(title, page=REFERENCE):
    return re.search(rf"^#+ {title}\n(.*?)(?=^#|\Z)", page, re.DOTALL | re.MULTILINE)[1]


def first_column(text):
    """The names in code font there."""
    cells = re.findall(r"^\|(.*?)\|", text, re.MULTILINE)
    return set(re.findall(r"`([\w-]+)`", " ".join(cells)))


def dataclasses_in(annotation):
    if dataclasses.is_dataclass(annotation):
        inner = typing.get_type_hints(annotation).values()
        return {annotation}.union(*map(dataclasses_in, inner))
    return set().union(*map(dataclasses_in, typing.get_args(annotation)))


@pytest.mark.parametrize(
    "record", sorted(dataclasses_in(Snapshot), key=str), ids=lambda record: record.__name__
)
def test_the_reference_lists_the_fields_of_the_snapshot(record):
    fields = {field.name for field in dataclasses.fields(record)}
    [row] = re.findall(rf"^\| `{record.__name__}` \|(.*)", section("The snapshot"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row)) == fields


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_the_reference_lists_the_options_of_the_guard():
    assert first_column(section("`Guard`")) == set(parameters(Guard)) - {"engines", "unknown"}


def test_the_reference_lists_every_public_name_with_its_parameters(new_guard, sync_engine):
    guard = new_guard(sync_engine())
    public = [(name, getattr(dbguard, name)) for name in dbguard.__all__]
    public += [(name, getattr(testing, name)) for name in testing.__all__]
    for owner in (guard, guard.controls, guard.known_keys("ids", sa.select(sa.literal(1)))):
        public += [(name, getattr(owner, name)) for name in dir(owner) if not name.startswith("_")]
    for name, value in public:
        if callable(value) and value not in (Guard, Snapshot):
            listed = re.findall(rf"`{name}\((.*?)\)`", REFERENCE)
            signatures = [re.findall(r"(?:^|, )\*?(\w+)", each) for each in listed]
            assert parameters(value) in signatures, name
        else:
            assert re.search(rf"`(guard\.)?{name}`", REFERENCE), name


def test_every_reason_and_kind_of_outage_is_explained():
    reasons = typing.get_args(typing.get_type_hints(Overloaded.__init__)["reason"])
    assert set(reasons) <= first_column(section("Other names"))
    diagnosis = typing.get_type_hints(Snapshot)["diagnosis"]
    kinds = typing.get_args(typing.get_type_hints(diagnosis)["kind"])
    assert first_column(section("Reading the diagnosis", PAGES["docs/operating.md"])) == set(kinds)


def test_the_reference_lists_every_command_and_its_options():
    [commands] = [x for x in _parser()._actions if isinstance(x, argparse._SubParsersAction)]
    listed = section("Commands")
    for name, command in commands.choices.items():
        assert f"`{name} " in listed
        options = set(re.findall(r"--[\w-]+", command.format_help())) - {"--help"}
        assert options <= set(re.findall(r"--[\w-]+", listed))


def test_the_reference_lists_every_metric(new_guard, sync_engine, registry):
    new_guard(sync_engine())
    names = {each.name + "_total" * (each.type == "counter") for each in registry.collect()}
    assert first_column(section("Metrics")) == names
