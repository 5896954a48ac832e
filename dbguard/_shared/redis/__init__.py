"""The shared store on Redis."""
