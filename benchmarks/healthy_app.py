"""An app that does what each request's query string asks, with one critical route."""

import asyncio
import json
import logging
import os
import time

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from sqlalchemy.util import await_only, greenlet_spawn
from starlette.concurrency import run_in_threadpool

from benchmarks.rivals import new_engine
from benchmarks.store import TAKE_ONE, read
from dbguard import Guard, GuardMiddleware, Public
from tests.troubled_app import TOKEN


def create_app():
    settings = json.loads(os.environ["RIVAL"])
    logging.disable()
    size, overflow = settings["pool"]
    given = new_engine(settings, size, max_overflow=overflow, pool_pre_ping=settings["pre_ping"])
    engine, blocking = getattr(given, "sync_engine", given), settings["style"] == "sync"

    def idle(seconds):
        return time.sleep(seconds) if blocking else await_only(asyncio.sleep(seconds))

    def hold(options, depth):
        with engine.connect() as connection:
            if item := options.get("item"):
                connection.execute(TAKE_ONE, {"item": int(item)})
            read(connection, float(options.get("cost", 0)))
            if depth > 1:
                connection.commit()
            if seconds := float(options.get("idle", 0)):
                idle(seconds)
            if depth > 1:
                hold({"cost": options.get("cost", 0)}, depth - 1)
            connection.commit()

    def work(request: Request):
        hold(request.query_params, int(request.query_params.get("nest", 1)))

    async def awaited(request: Request):
        await (run_in_threadpool if blocking else greenlet_spawn)(work, request)

    async def stream(request: Request):
        async def messages():
            for _ in range(3):
                yield "next"
                await awaited(request)

        return StreamingResponse(messages())

    app, endpoint = FastAPI(openapi_url=None), work if blocking else awaited
    for path in ("/orders", "/batch"):
        app.post(path)(endpoint)
    for path in ("/work", "/other", "/page", *(f"/{n}" for n in range(settings["routes"]))):
        app.get(path)(endpoint)
    app.get("/stream")(stream)
    if settings["name"] == "dbguard":
        guard = Guard(given, redis=settings["redis"])
        app.add_middleware(GuardMiddleware, guard=guard)
        app.mount("/status", guard.status_app(token=TOKEN))
        guard.critical("POST /orders")
        guard.protect("GET /page", cache=Public(ttl=60, per=None))
    return app
