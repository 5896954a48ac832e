"""The keys and values of cached functions."""

import asyncio
import collections
import dataclasses
import datetime as dt
import enum
import inspect
import uuid
from decimal import Decimal
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
import sqlmodel
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, SecretStr, field_validator
from sqlalchemy.orm import Session

from dbguard._cache.functions.codec import Results
from dbguard._cache.keys import Uncacheable


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Line:
    price: Decimal
    colour: Colour


class Cart(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    lines: list[Line] = []
    picture: bytes = b""
    link: HttpUrl | None = None
    opened: dt.datetime | None = Field(None, alias="openedAt")


class Hero(sqlmodel.SQLModel, table=True):
    id: int = sqlmodel.Field(primary_key=True)


class Doubling(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def double(cls, n):
        return 2 * n


class Secretive(BaseModel):
    token: SecretStr


class Subcart(Cart):
    extra: int


class Summer(dt.tzinfo):
    def utcoffset(self, moment):
        return moment and dt.timedelta(hours=2 if 3 < moment.month < 11 else 1)


def results(annotation):
    def function(): ...

    function.__annotations__["return"] = annotation
    return Results(function)


NOW = dt.datetime(2027, 1, 1, 12, 30, 0, 5)
LINE = Line(Decimal("1.10"), Colour.RED)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Cart, Cart(lines=[LINE], picture=b"\xff\x00", link="http://a.example/", openedAt=NOW)),
        (list[Line] | None, [LINE]),
        (Decimal, Decimal("0.10")),
        (dt.datetime, NOW.replace(tzinfo=dt.timezone(dt.timedelta(hours=2)))),
        (dt.datetime, NOW.replace(tzinfo=ZoneInfo("Europe/Oslo"))),
        (uuid.UUID, uuid.uuid4()),
        (bytes, b"\xff"),
        (Colour, Colour.RED),
        (dict[int, tuple[str, ...]], {1: ("a",)}),
        (dict, {"at": NOW, "price": Decimal("2.50"), (1, 2): {uuid.uuid4()}}),
        ("list[Line]", [LINE]),
        (int, "007"),
        (float, 1),
        (list[int], (True, 2.0)),
        (Line, {"price": "1.10", "colour": "red", "more": 1}),
        (Session, "a type that Pydantic does not know"),
    ],
)
def test_values_come_back_as_they_were(annotation, value):
    codec = results(annotation)
    restored = codec.open(codec.dump(value))
    assert (restored, type(restored), repr(restored)) == (value, type(value), repr(value))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, LINE),
        (Cart, {"lines": [LINE]}),
        (list[Line], [Hero(id=1)]),
        (Any, NOW.replace(fold=1)),
        (Any, NOW.replace(tzinfo=Summer())),
        (Any, {enum.IntEnum("Size", "SMALL").SMALL}),
        (collections.deque[int], collections.deque([1], maxlen=1)),
        (dict[str, int], collections.Counter("aa")),
        (Doubling, Doubling(n=1)),
        (Secretive, Secretive(token="a")),
        (Cart, Subcart(extra=1)),
        (Session, Session()),
        (Hero, Hero(id=1)),
    ],
)
def test_what_would_come_back_changed_is_not_stored(annotation, value):
    with pytest.raises(Uncacheable):
        results(annotation).dump(value)


def test_a_default_that_a_factory_made_is_kept():
    hours = [1]

    class Report(BaseModel):
        hour: int = Field(default_factory=lambda: hours[-1])

    payload = (codec := results(Report)).dump(Report())
    hours.append(2)
    assert codec.open(payload).hour == 1


def test_a_result_that_is_no_longer_valid_is_made_again(new_guard):
    now = [0]

    @new_guard().cached(60)
    def offer() -> Annotated[Line, AfterValidator(lambda x: x if x.price > now[0] else int("x"))]:
        return Line(Decimal(now[0] + 1), Colour.RED)

    assert offer().price == offer().price == 1
    now[0] = 1
    assert offer().price == 2


def test_what_was_unset_stays_unset():
    codec = results(Cart)
    cart = codec.open(codec.dump(Cart(id=uuid.uuid4(), lines=[LINE])))
    assert cart.model_fields_set == {"id", "lines"}


@given(st.sampled_from([Any, int, float, str, bool, list[int], dict[str, float], Line]), st.data())
def test_no_annotation_changes_a_result(annotation, data):
    codec, value = results(annotation), data.draw(PLAIN)
    assert repr(codec.open(codec.dump(value))) == repr(value)


class Tree(BaseModel):
    branches: list["Tree"] | None
    line: Annotated[Line, "a note"]


def test_the_shape_of_a_type_is_its_fields():
    assert results(dict[str, Tree]).shape == (
        "dict[str, Tree(branches: Union[list[Tree], NoneType], "
        "line: Line(colour: Colour, price: Decimal))]"
    )


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=4)
    | st.binary(max_size=4)
    | st.decimals(allow_nan=False)
    | st.uuids()
    | st.dates()
    | st.datetimes().filter(lambda moment: not moment.fold)
    | st.timedeltas()
)
PLAIN = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner),
    max_leaves=6,
)


TRICKY = st.sampled_from([1, 1.0, True, "1", b"1", (1,), [1], None, "None", "a:b", "a", "b", "_"])


@pytest.mark.parametrize("template", [None, "{a}:{b}", "{a}"])
def test_different_arguments_never_share_an_entry(new_guard, template):
    guard = new_guard()
    echo = guard.cached(60, key=template)(lambda a, b: repr((a, b)))

    @given(st.tuples(TRICKY | PLAIN, TRICKY))
    def check(arguments):
        assert echo(*arguments) == repr(arguments)

    check()


def test_a_method_is_keyed_by_what_its_template_names(new_guard):
    guard = new_guard()

    @dataclasses.dataclass
    class Shop:
        tenant: str

        @guard.cached(60, key="{self.tenant}", tags="{self.tenant}")
        def page(self, number: int, *more: int, size: int = 10) -> str:
            return f"{self.tenant} {number} {more} {size} {uuid.uuid4()}"

    first = Shop("a").page(1)
    assert Shop("a").page(number=1, size=10) == first
    assert len({first, Shop("b").page(1), Shop("a").page(2), Shop("a").page(1, 2)}) == 4
    guard.invalidate("a")
    assert Shop("a").page(1) != first
    assert list(inspect.signature(Shop.page).parameters) == ["self", "number", "more", "size"]


def generator():
    yield


def two(a, b): ...


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g: g.cached(60, ignore="c")(two), "no parameter of two.*it has a, b"),
        (lambda g: g.cached(60, key="{c}")(two), "no parameter of two.*it has a, b"),
        (lambda g: g.cached(60, key="{}")(two), "no parameter"),
        (lambda g: g.cached(60, key=str)(two), "key takes templates"),
        (lambda g: g.cached(60, tags=["{c}"])(two), "tags template"),
        (lambda g: g.cached(60, tags=["{"]), "tags has a bad template"),
        (lambda g: g.cached(60)(generator), "generator"),
        (lambda g: g.cached(60)(staticmethod(two)), "decorates a function"),
        (lambda g: g.cached(two), r"write @guard.cached\(ttl=60\)"),
        (lambda g: g.cached(0), "ttl must be"),
        (lambda g: g.cached(60, per="tenant"), "per must be None, or a plain `def` function"),
        (lambda g: g.cached(60, per=lambda request: 1), "without arguments"),
        (lambda g: g.cached(60, per=asyncio.sleep), "plain `def`"),
        (lambda g: g.cached(60, exists="products"), "exists must be"),
        (lambda g: g.invalidate(["a"]), "a tag must be a string"),
        (lambda g: g.invalidate_on_commit(None, "a"), "session must be"),
    ],
)
def test_mistakes_are_named(new_guard, declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare(new_guard())


class Shelf(BaseModel):
    rows: list[dict[str, list[int]]]
    pairs: tuple[int, list[int]] | None = None
    seen: set[int] = set()


@pytest.mark.parametrize("pairs", [None, (1, [2])])
def test_no_caller_can_change_a_hot_result_for_the_next(new_guard, pairs):
    def made():
        return [Shelf(rows=[{"a": [1]}], pairs=pairs)]

    @new_guard().cached(60)
    def shelves() -> list[Shelf]:
        return made()

    for _ in range(5):
        own = shelves()
        assert own == made()
        assert own[0].model_fields_set == {"rows", "pairs"}
        own[0].rows[0]["a"].append(2), own[0].seen.add(3), own[0].model_fields_set.add("seen")
        (own[0].pairs or (0, []))[1].append(4)
        own.pop().rows = []
