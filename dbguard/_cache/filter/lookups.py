"""Finds the keys that a filter calls absent. That is only a hint, so they are looked up last."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol


class Filter(Protocol):
    def doubt(self, key: Any) -> int | None:
        """The key's hash if the filter lacks the key, or None if the key may exist."""

    def learn(self, hashed: int) -> None: ...


Filters = Mapping[str | None, Filter]
"""Filters by parameter name. The name None means the only parameter that there is."""


def by_parameter(filters: Filters, names: Collection[str], where: str) -> dict[str, Filter]:
    known = ", ".join(names) or "none"
    if None in filters and len(names) != 1:
        raise ValueError(
            f"exists must say which parameter of {where} is the key, as in "
            f'exists={{"item_id": keys}}; it has {known}'
        )
    named = {name or next(iter(names)): each for name, each in filters.items()}
    for name in named.keys() - set(names):
        raise ValueError(f"exists names {name!r}, which is no parameter of {where}; it has {known}")
    return named


Doubts = list[tuple[Filter, int]]
"""The filters that lack a key, each with that key's hash."""


@dataclass(frozen=True, slots=True)
class Existence:
    """The filters of one route or function, by parameter."""

    filters: Mapping[str, Filter]

    def doubts(self, values: Mapping[str, Any]) -> Doubts:
        return [
            (known, hashed)
            for name, known in self.filters.items()
            if name in values and (hashed := known.doubt(values[name])) is not None
        ]


def learn(doubts: Doubts) -> None:
    """Add keys that turned out to exist to the filters that lacked them."""
    for known, hashed in doubts:
        known.learn(hashed)
