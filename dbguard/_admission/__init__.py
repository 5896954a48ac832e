"""Who gets a connection, in what order, and who is refused."""
