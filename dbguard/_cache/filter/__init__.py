"""`guard.known_keys`: Bloom filters that give look-ups of absent keys the lowest priority."""
