import pytest

from tests.lanes.conftest import holders, tiers


def test_names_from_clients_neither_grow_the_lanes_nor_displace_one(
    sync_engine, new_guard, registry, caplog
):
    guard = new_guard(engine := sync_engine())
    orders = guard.lane("orders", "critical")

    def lane_for(name):
        with guard.lane(name), engine.connect():
            pass

    for name in ("orders", *map(str, range(700))):
        lane_for(name)
    before = tiers(guard)
    for number in range(700, 1000):
        lane_for(f"{number}{' ' * (number % 7)}")
    assert (tiers(guard), len(before)) == (before, 501)
    assert ("other lanes", "normal") in before
    assert caplog.text.count("has named 500 lanes") == 1
    with orders, engine.connect(), guard.lane("first used late", "normal"), engine.connect():
        assert holders(guard) == ["first used late", "orders"]
    assert ("orders", "critical") in tiers(guard)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": print}, TypeError, r'write @guard.lane\("its-name"\)'),
        ({"name": ["a"]}, TypeError, "name must be a string"),
        ({"name": " "}, ValueError, "name must be printable and not empty"),
        ({"name": "a\nb"}, ValueError, "name must be printable"),
        ({"name": "a" * 201}, ValueError, "at most 200 characters, not 201"),
        ({"tier": "high"}, ValueError, "critical, normal, protected or background, not 'high'"),
        ({"tier": 1}, TypeError, "tier must be a string"),
        ({"limit": 0}, ValueError, "limit must be at least 1"),
        ({"limit": "2"}, TypeError, "limit must be a whole number"),
        ({"caller": lambda request: 1}, TypeError, "caller must be a name or an id"),
        ({"caller": object()}, TypeError, "caller must be a name or an id"),
    ],
)
def test_bad_input(new_guard, arguments, error, message):
    with pytest.raises(error, match=message):
        new_guard().lane(**{"name": "export"} | arguments)


def test_what_would_run_outside_the_lane_cannot_be_decorated(new_guard):
    lane = new_guard().lane("export")

    def rows():
        yield

    async def later():
        pass

    with pytest.raises(TypeError, match=r"rows\(\) is a generator"):
        lane(rows)
    with pytest.raises(TypeError, match="decorates a function, not a type"):
        lane(dict)
    with pytest.raises(TypeError, match="returned a coroutine"):
        lane(lambda: later())()
