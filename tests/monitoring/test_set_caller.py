"""`guard.set_caller`, by which an app names its callers once it knows them."""

import asyncio
from typing import Annotated

import pytest
from fastapi import Depends, Header, Request

from dbguard._asgi import callers
from tests.monitoring.test_diagnosis import HEAVY, INNOCENT, play
from tests.support import ONE, client


@pytest.fixture
def site(shop):
    """It signs a request in only after that has taken its connection, as most apps do."""

    async def signed_in(x_tenant: Annotated[str | None, Header()] = None):
        async with shop.engine.connect() as connection:
            await connection.execute(ONE)
            shop.guard.set_caller(x_tenant)
            yield

    @shop.app.get("/search", dependencies=[Depends(signed_in)])
    async def search(request: Request):
        await asyncio.sleep(float(request.headers.get("x-cost", 0.002)))

    return shop


async def status(site, credential, tenant=None):
    headers = {"authorization": credential} | ({"x-tenant": tenant} if tenant else {})
    return (await site.get("/search", headers=headers)).status_code


@pytest.mark.parametrize("guard_options", [{}, {"mode": "observe"}])
async def test_the_culprit_has_the_apps_name(site):
    site.client = client(site.app, raise_app_exceptions=False)
    site.get = site.client.get
    seen = await play(site, 3, INNOCENT, (12, "/search", {**HEAVY, "x-tenant": " <b>acme "}))
    assert (seen[-1].diagnosis.kind, seen[-1].diagnosis.culprit) == ("caller", "<b>acme")


async def test_users_behind_one_credential_are_told_apart(site):
    shared = {"authorization": "Bearer gateway"}
    others = (10, "/search", {**shared, "x-tenant": "ann"})
    await play(site, 1, others)
    seen = await play(site, 4, others, (12, "/search", {**HEAVY, **shared, "x-tenant": "acme"}))
    assert "acme" in {each.diagnosis.culprit for each in seen}
    assert not {each.diagnosis.culprit for each in seen if each.diagnosis.kind == "caller"} - {
        "acme"
    }
    site.guard.controls.degrade(caller="acme")
    assert await status(site, "Bearer gateway", "ann") == 200


async def test_a_later_request_is_known_at_the_door(site):
    assert [await status(site, token, "acme") for token in ("one", "two")] == [200, 200]
    site.guard.controls.degrade(caller="acme")
    assert [await status(site, token) for token in ("one", "two", "three")] == [503, 503, 200]


async def test_an_address_is_not_remembered(site):
    await site.get("/search", headers={"x-tenant": "acme"})
    site.guard.controls.degrade(caller="acme")
    assert (await site.get("/search")).status_code == 200


@pytest.mark.parametrize("name", ["x" * 5000, "s3cr3t-s3cr3t", "a\tb"])
async def test_a_long_secret_or_odd_name_is_shown_as_a_hash(site, name):
    seen = await play(site, 3, INNOCENT, (12, "/search", {**HEAVY, "x-tenant": name}))
    assert seen[-1].diagnosis.culprit.startswith("key-")
    assert name not in repr(seen)


async def test_only_the_latest_credentials_are_remembered(site, monkeypatch):
    monkeypatch.setattr(callers, "MOST_KNOWN", 2)
    for token in ("one", "two", "three"):
        await status(site, token, "acme")
    site.guard.controls.degrade(caller="acme")
    assert [await status(site, token) for token in ("one", "three")] == [200, 503]


async def test_it_names_a_lane_and_does_nothing_elsewhere(shop):
    shop.guard.set_caller("nobody")
    with pytest.raises(TypeError, match="a name or an id"):
        shop.guard.set_caller(object())

    async def export(tenant, seconds):
        async with shop.guard.lane("export", "background"), shop.engine.connect():
            shop.guard.set_caller(tenant)
            await asyncio.sleep(seconds)

    async with asyncio.TaskGroup() as tasks:
        for number in range(40):
            tasks.create_task(export(number, 0.002)), tasks.create_task(export("acme", 1))
            await asyncio.sleep(0.1)
            found = shop.guard.snapshot().diagnosis
    assert found.culprit == "acme"
