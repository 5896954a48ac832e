"""The shared store of one host, for a guard without Redis."""
