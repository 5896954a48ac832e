"""Who gets the next connection. These classes are given the time, take no lock and do no I/O."""
