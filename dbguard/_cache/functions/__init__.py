"""`guard.cached`: the cache engine on a function."""
