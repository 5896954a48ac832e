"""The examples in the docs run."""

import asyncio
import os
import re
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

import dbguard
from tests.cache.test_filter import Product
from tests.ports import free_port
from tests.support import client, lifespan

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
async def test_example(code, sync_engine, new_guard, monkeypatch, tmp_path):
    app = FastAPI()
    for path in ("/orders", "/checkout/pay", "/search"):
        app.post(path)(lambda: "real")
    for path in ("/feed/{city}", "/offers/{city}", "/reports/sales", "/products/{id}"):
        app.get(path)(lambda: "real")
    names = {**vars(dbguard), "app": app, "engine": sync_engine(), "guard": new_guard()}
    names |= {"AsyncSession": AsyncSession, "Cart": dict, "Product": Product, "select": select}
    monkeypatch.setenv("DBGUARD_TOKEN", "letmein")
    monkeypatch.chdir(tmp_path)
    names["os"] = os
    exec(code.replace(":6379", f":{free_port()}"), names)  # Not a Redis that may be running here.
    if names["app"] is not app:  # A whole program.
        async with lifespan(names["app"]), client(names["app"]) as http:
            assert (await http.post("/orders")).is_success
            assert (await http.get("/sales")).json() == {"orders": 1}
        names["guard"].close()
        names["engine"].dispose()
        return
    if not names["guard"].snapshot().engines:
        names["guard"].attach(names["engine"])
    if "add_middleware" not in code:
        app.add_middleware(dbguard.GuardMiddleware, guard=names["guard"])
    for test in [each for name, each in names.items() if name.startswith("test_")]:
        app.router.routes.clear()
        app.post("/orders")(lambda: names["engine"].connect().close())
        app.get("/feed/{city}")(lambda: names["engine"].connect().close() or "real")
        names["guard"].attach(names["engine"])
        names["guard"].critical("POST /orders")
        names["guard"].protect("/feed/*", cache=dbguard.Public(60), fallback={"items": []})
        await asyncio.to_thread(test, TestClient(app))
    async with lifespan(app), client(app) as http:
        assert (await http.get("/feed/oslo")).json() == "real"
    names["guard"].close()
