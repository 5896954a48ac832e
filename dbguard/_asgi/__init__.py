"""The ASGI adapter: routes, rules and responses."""
