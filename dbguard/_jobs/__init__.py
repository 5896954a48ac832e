"""Background work that never overlaps itself."""
