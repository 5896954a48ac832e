"""The examples in the docs run."""

import re
from pathlib import Path

import pytest
from fastapi import FastAPI
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

import dbguard
from dbguard._demo.server import free_port
from tests.support import client, lifespan
from tests.test_filter import Product

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
async def test_example(code, sync_engine, new_guard):
    app = FastAPI()
    for path in ("/orders", "/checkout/pay", "/search"):
        app.post(path)(lambda: "real")
    for path in ("/feed/{city}", "/offers/{city}", "/reports/sales", "/products/{id}"):
        app.get(path)(lambda: "real")
    names = {**vars(dbguard), "app": app, "engine": sync_engine(), "guard": new_guard()}
    names |= {"AsyncSession": AsyncSession, "Cart": dict, "Product": Product, "select": select}
    exec(code.replace(":6379", f":{free_port()}"), names)  # Not a Redis that may be running here.
    if "add_middleware" not in code:
        app.add_middleware(dbguard.GuardMiddleware, guard=names["guard"])
    async with lifespan(app), client(app) as http:
        assert (await http.get("/feed/oslo")).json() == "real"
    names["guard"].close()
