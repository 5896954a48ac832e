"""A function with `per=` hits, whatever else its framework keeps for each request or task."""

import contextvars
import itertools
import uuid

import celery
import flask
import pytest
import structlog
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider

pytestmark = pytest.mark.real_time

tenant = contextvars.ContextVar("tenant")


def under_flask(work):
    app = flask.Flask(__name__)

    @app.get("/<name>")
    def page(name):
        flask.g.request_id = uuid.uuid4()
        return work(name)

    return lambda name: app.test_client().get(f"/{name}").text


def under_celery(work):
    task = celery.Celery(set_as_current=False).task(name="work", shared=False)(work)
    return lambda name: task.apply((name,)).get()


def under_structlog(work):
    def call(name):
        with structlog.contextvars.bound_contextvars(request=uuid.uuid4(), user=object()):
            return work(name)

    return call


def under_opentelemetry(work):
    def call(name):
        context.attach(baggage.set_baggage("request", uuid.uuid4().hex))
        with TracerProvider(shutdown_on_exit=False).get_tracer("shop").start_as_current_span("a"):
            return work(name)

    return call


@pytest.mark.parametrize("stack", [under_flask, under_celery, under_structlog, under_opentelemetry])
def test_it_hits_and_keeps_tenants_apart(new_guard, stack):
    guard, loads = new_guard(per=tenant.get), itertools.count(1)
    greeting = guard.cached(60)(lambda: f"{tenant.get()} {next(loads)}")

    def work(name):
        tenant.set(name)
        with guard.lane("greeting"):
            return greeting()

    call = stack(work)
    assert [contextvars.Context().run(call, name) for name in "abab"] == ["a 1", "b 2"] * 2
