"""`guard.lane`: admission for work that is no route of an ASGI app."""
