"""`guard.known_keys`: keeps look-ups of keys that do not exist from the database."""
