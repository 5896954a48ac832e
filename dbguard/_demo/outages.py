"""The shop's usual traffic, and what goes wrong."""

import random
from dataclasses import dataclass
from typing import Any

from dbguard._demo import database
from dbguard._demo.shop import LARGE_TENANT
from dbguard._demo.traffic import Stream


def _customer(chance: random.Random) -> dict[str, Any]:
    return {"headers": {"authorization": f"Bearer {chance.randrange(100_000)}"}}


def _search(chance: random.Random) -> str:
    return f"/search?city={chance.randrange(database.CITIES)}"


ORDERS = Stream("Orders (critical)", 30, lambda _: "/orders", "POST", options=_customer)
PRODUCTS = Stream(
    "Product pages", 30, lambda chance: f"/products/{chance.randint(1, 500)}", options=_customer
)
SEARCHES = Stream("Other tenants' searches", 30, _search, options=_customer)
HOME = Stream(
    "Home pages (protected)", 120, lambda chance: f"/home/{chance.randrange(database.CITIES)}"
)


@dataclass(frozen=True)
class Outage:
    name: str
    title: str
    story: str
    innocent: tuple[Stream, ...]
    culprits: tuple[Stream, ...] = ()


OUTAGES = (
    Outage(
        "avalanche",
        "Cache avalanche",
        "The job that keeps the home pages cached overruns. They expire together, and every view "
        "runs a slow query.",
        (ORDERS, PRODUCTS, HOME),
    ),
    Outage(
        "tenant",
        "Heavy tenant",
        "One tenant sends 60 slow searches a second, to the route that everybody searches on.",
        (ORDERS, SEARCHES),
        (Stream("", 60, _search, options=lambda _: {"headers": {"authorization": LARGE_TENANT}}),),
    ),
    Outage(
        "lock",
        "Lock queue",
        f"An ALTER TABLE waits behind an idle transaction, and {database.LISTS} routes that read "
        "its table queue behind it. On SQLite, their statements sleep instead.",
        (ORDERS, PRODUCTS),
        (Stream("", 60, lambda c: f"/reviews/{c.randrange(database.LISTS)}", options=_customer),),
    ),
)
