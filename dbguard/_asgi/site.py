"""Hooks the app that one `GuardMiddleware` guards, and keeps its table of routes up to date."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Scope

from dbguard._asgi import frameworks
from dbguard._asgi.answers import Answer
from dbguard._asgi.discovery import router_of
from dbguard._asgi.openapi import with_refusals
from dbguard._asgi.services import Services
from dbguard._asgi.table import Table
from dbguard._core.log import logger
from dbguard._telemetry import sentry


class Site:
    def __init__(
        self, services: Services, middleware: Any, enter: Callable[..., Any], refusal: Answer
    ) -> None:
        """`enter` does the work of `middleware`, for the app that it is given first."""
        self._services, self._middleware, self._enter = services, middleware, enter
        self.refusal = refusal
        self.app: ASGIApp = middleware.app
        self.router = router_of(self.app)
        self.outside = ""
        """Names any middleware of the app's own that requests may pass before they reach `app`."""
        self.table: Table | None = None
        """The table whose hooks are in place. There is none while the guard has only been off."""
        self._started = False
        self._changes = contextlib.ExitStack()
        self._lock = threading.RLock()

    def start(self, scope: Scope, *, warming: bool = False) -> Table | None:
        """Check the rules the first time, and put the hooks in place unless the guard is off."""
        services = self._services
        with self._lock:
            services.flags.refresh()
            wanted, first = warming or services.flags.mode != "off", not self._started
            if self.table is None and (first or wanted):
                with contextlib.ExitStack() as changes:
                    changes.callback(self._unhook)
                    self._settle_in(scope, changes)
                    self.table = self.build()
                    if wanted:
                        self._describe_refusals(scope, self.table, changes)
                        sentry.install()
                        self._changes = changes.pop_all()
            if first:
                self._started = True
                services.rules.watchers.append(self._rebuild)
                services.lifecycle.on_close.append(lambda: self._changes.close())
                services.lifecycle.start()
                if scope["type"] != "lifespan" and not warming:
                    services.without_lifespan()
        return self.table

    def build(self) -> Table:
        services = self._services
        table = Table(services, self, running=self._started)
        if services.rules.need_engine and not services.engines.expected:
            table.unhook()
            raise ValueError(
                "This Guard has declared routes but no engine, so it can protect nothing. Pass "
                "the engine to Guard(...), or call guard.attach(engine) or guard.attach_all() "
                "before start-up ends."
            )
        services.targets[self] = [row.target for row in table.rows]
        return table

    def latest(self, table: Table) -> Table:
        """Return `table`, or a newer one if the routes have changed. This fails no request."""
        if (present := self.table) is not None and present.is_outdated():
            try:
                self._rebuild()
            except (TypeError, ValueError) as error:
                present.note_routes()
                logger.error("The routes have changed, but dbguard keeps the old ones: %s", error)
        return self.table or table

    def _settle_in(self, scope: Scope, changes: contextlib.ExitStack) -> None:
        """Find the app's router, and move a middleware that was added outside all others."""
        app, middleware = scope.get("app"), self._middleware
        entries = (each for each in frameworks.added_to(app) if each.cls is type(middleware))
        given = (x for entry in entries for x in (*entry.args, *entry.kwargs.values()))
        added = any(getattr(each, "_services", None) is self._services for each in given)
        # A middleware that is a closure hides the router.
        self.router = self.router or getattr(app, "router", None)
        if added and self.router is getattr(app, "router", None):
            try:
                self.app = frameworks.move_outside(app, middleware, self._enter, changes)
            except frameworks.CHANGED as error:
                problem = "dbguard cannot get outside other middleware, so add GuardMiddleware last"
                frameworks.log.problem(problem, error)
        # Nothing leads from a mounted app to the one that it is mounted in.
        if scope["type"] != "lifespan" and "router" in scope:
            self.outside = "of the app that this one is mounted in"

    def _describe_refusals(self, scope: Scope, table: Table, changes: contextlib.ExitStack) -> None:
        """Add the 503 to the OpenAPI schema of the app, and of those that are mounted in it."""
        stacks = {id(each): each for row in table.rows for each in row.route.endpoint.apps}
        apps = {id(link): link for each in stacks.values() for link in frameworks.chain(each)}
        if self.router is getattr(app := scope.get("app"), "router", None):
            apps[id(app)] = app
        for app in apps.values():
            frameworks.extend_schema(app, with_refusals, changes)

    def _rebuild(self) -> None:
        with self._lock:
            new = self.build()
            if self.table is None:
                return new.unhook()  # It was built only to check the rules.
            old, self.table = self.table, new
            return old.unhook()

    def _unhook(self) -> None:
        if self.table is not None:
            self.table.unhook()
        self.table = None
