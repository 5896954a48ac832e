"""Who uses the connections, and what follows from that."""
