"""Who gets the next connection: the gate's decisions, and the lock and the door around them."""
