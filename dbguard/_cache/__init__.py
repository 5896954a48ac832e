"""The cache engine: entries, their store and their loads."""
