"""After each fault nothing is left over, and each acknowledged order is there exactly once."""

import pytest

from tests import faults
from tests.servers import Sentinel
from tests.site import Site
from tests.support import until

ONLY_IN_SWEEP = [pytest.param(each, marks=pytest.mark.sweep) for each in ("psycopg", "aiomysql")]
pytestmark = [
    pytest.mark.server,
    pytest.mark.parametrize("driver", ["asyncpg", "pymysql", *ONLY_IN_SWEEP]),
    # Drivers leave the sockets of a killed server, and of a cancelled connect, to the collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


@pytest.mark.parametrize("fault", faults.ALL, ids=lambda fault: fault.__name__)
async def test_fault(server, driver, redis_server, fault):
    async with Site(server, driver, redis_server).open() as site:
        await fault(site)


@pytest.mark.usefixtures("shared_redis")
async def test_sentinel_failover(server, driver):
    with Sentinel() as servers:
        async with Site(server, driver, servers.replica, servers.client()).open() as site:
            servers.master.kill()
            await until(lambda: site.guard._components.store.away)
            await site.sees("200", count=50)
