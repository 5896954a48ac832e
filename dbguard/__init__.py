"""Keeps a FastAPI or Starlette app's core flows alive when its database is overloaded."""

from dbguard._asgi.middleware import GuardMiddleware
from dbguard._core.errors import Overloaded
from dbguard._core.policy import Public
from dbguard._guard import Guard
from dbguard._monitoring.snapshot import Snapshot

__all__ = ["Guard", "GuardMiddleware", "Overloaded", "Public", "Snapshot"]
