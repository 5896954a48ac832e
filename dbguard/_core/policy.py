"""What users declare about routes, and the lane specifications that are built from that."""

import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dbguard._core import settings
from dbguard._core.settings import NOT_GIVEN, Duration, Per
from dbguard._core.tags import Templates

SLOW = 0.1
"""Seconds after which a hold counts as slow. It is also the default wait of protected work."""
LONGEST_QUEUE = 10_000
"""How many waiters make a queue full."""

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
WEBSOCKET = "WS"
SAFE = frozenset({"GET", "HEAD", "OPTIONS", "QUERY", WEBSOCKET})
"""The methods by which a request says that it only reads."""
CREDENTIALS = frozenset({b"authorization", b"proxy-authorization", b"cookie"})
_TOKEN = re.compile(r"[-!#$%&'+.^_`|~0-9a-z]+")


class Tier(enum.Enum):
    CRITICAL = "critical"
    NORMAL = "normal"
    PROTECTED = "protected"
    BACKGROUND = "background"


@dataclass(frozen=True, eq=False, slots=True)
class LaneSpec:
    """What was declared about a lane. Each gate keeps the lane's state in its own `Lane`."""

    name: str
    tier: Tier
    limit: int | None = None
    wait: float | None = None
    has_fallback: bool = False
    unknown_keys: bool = False
    """The lane looks up keys that a filter calls absent, so it is served last."""

    @property
    def sheddable(self) -> bool:
        return self.tier in (Tier.NORMAL, Tier.PROTECTED)

    @property
    def max_wait(self) -> float:
        """Seconds that a protected request waits in a queue that is not moving."""
        return SLOW if self.wait is None else self.wait


PING = LaneSpec("ping", Tier.BACKGROUND)
"""The lane of dbguard's own trivial statements."""


class Public:
    """One stored response for everyone.

    Args:
        ttl: How long a response is fresh.
        per: A function that returns whom the page is for, such as a tenant. None for everyone.
        stale: How long after its creation it may stand in when the database is overloaded.
            ``math.inf`` keeps it for ever, 0 never uses it.
        vary: Request headers that the response depends on.
        tags: Templates over the path parameters, such as ``"city:{city}"``, for `invalidate`.
    """

    __slots__ = ("per", "stale", "tags", "ttl", "vary")

    def __init__(
        self,
        ttl: Duration,
        *,
        per: Per | None = NOT_GIVEN,
        stale: Duration = 86_400,
        vary: str | Iterable[str] = (),
        tags: str | Iterable[str] = (),
    ) -> None:
        self.ttl = settings.seconds("ttl", ttl)
        self.per = settings.per(per)
        self.stale = settings.seconds("stale", stale, zero=True, infinite=True)
        self.vary = frozenset(map(_header_name, vary.split(",") if isinstance(vary, str) else vary))
        self.tags = Templates(tags)

    def __repr__(self) -> str:
        vary = sorted(name.decode() for name in self.vary)
        tags = list(self.tags.all)
        return f"Public(ttl={self.ttl}, stale={self.stale}, vary={vary}, tags={tags})"


def _header_name(name: object) -> bytes:
    if not isinstance(name, str) or not _TOKEN.fullmatch(name.strip().lower()):
        raise ValueError(f"vary must list header names, and {name!r} is not one")
    header = name.strip().lower().encode()
    if header in CREDENTIALS:
        raise ValueError(
            f"vary cannot name {name!r}: a Public hit skips authentication. "
            "Cache per-user data behind it, with guard.cached."
        )
    return header


@dataclass(frozen=True, slots=True)
class Policy:
    tier: Tier
    cache: Public | None = None
    fallback: Any = None
    """The fallback, already converted to the form in which it will be sent or returned."""
    limit: int | None = None
    wait: float | None = None
    exists: Mapping[str | None, Any] | None = None
    deadline: float | None = None
    fallback_is_public: bool = False
    retryable: bool = False


UNDECLARED = Policy(Tier.NORMAL)
