"""Circuit breakers: when they change state, and who is told."""
