"""Keeps a FastAPI or Starlette app's core flows alive when its database is overloaded."""

from dbguard._asgi.policy import Public
from dbguard._errors import Overloaded
from dbguard._evidence.snapshot import Snapshot
from dbguard._guard import Guard
from dbguard._middleware import GuardMiddleware

__all__ = ["Guard", "GuardMiddleware", "Overloaded", "Public", "Snapshot"]
