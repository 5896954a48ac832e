"""The store that the workers share: on Redis, or on one host in a SQLite file."""
