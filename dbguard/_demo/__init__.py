"""`dbguard demo`: an outage in a small shop, with and without the guard."""
