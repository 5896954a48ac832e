"""The cases that the manual shows, each with its words, and for an outage its target."""

OUTAGES = {
    "none": ("No fault, and the pool is 70% used", (99.5, 99)),
    "heavy-tenant": ("One caller sends 30 requests of 0.8 s a second", (99.5, 98)),
    "flood": ("One caller sends 150 of 80 ms a second", (99.5, 98)),
    "heavy-sql": ("One caller sends 10 a second that each use 0.4 s of the core", (99.5, 98)),
    "slow-writes": ("A `POST` route gets 15 of 1.5 s a second", (98, 96)),
    "slow-calls": ("Two `POST` routes call a service for 3 to 4 s", (98, 93)),
    "crawler": ("A crawler sends 15 reads of 1.5 s a second", (93, 90)),
    "brownout": ("Every statement takes three times as long", (70, 65)),
    "retry-storm": ("Clients retry after a lock of 2 s *", (80, 80)),
    "order-bot": ("A bot sends 60 orders of 0.5 s a second", (99.5, 99.5)),
    "hot-row": ("200 callers a second buy one item *", (99.5, 99.5)),
    "poison-query": ("10 reads a second take 3 s, and look like any others *", (99.5, 99.5)),
    "lock-queue": ("A lock blocks six routes *", (99.5, 99.5)),
    "changed-plan": ("The statement of six routes takes 2 s *", (99.5, 99.5)),
    "hang-ups": ("Reads take 20 s, and their clients leave", (99.5, 99.5)),
    "slow-route": ("A route gets 30 reads of 2 s a second", (99.5, 99.5)),
    "failover": ("A failover leaves connections hanging; from 3 s", (99.5, 99.5)),
    "restart": ("The database is down for 2 s; from 5 s", (99.5, 99.5)),
    "avalanche": ("Cached pages take 1 s to build; two workers", (99.5, 99.5)),
    "avalanche-freeze": ("The same while Redis is frozen", (99.5, 99.5)),
    "full-pooler": ("Slow routes fill a PgBouncer of six workers *", (99.5, 99.5)),
}
"""A target is the percentage in time, for the async app and for the sync one."""

LOADS = {
    "nearly-full": "Uneven traffic uses 88% of a pool of 10",
    "short-timeout": "Requests of 0.5 s use 4 of 5 connections; `pool_timeout` is 2 s",
    "slow-pages": "One page in ten takes 1.5 s, and the pool is 76% used",
    "longer-trips": "Every 3 s, round trips take 15 ms more",
    "pooled": "Six workers use 60% of a PgBouncer",
    "large-burst": "2,000 requests of 0.2 s meet a pool of 80",
}
