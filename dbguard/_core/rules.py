"""Patterns and marked endpoints, and which of them governs a route."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dbguard._core.log import logger
from dbguard._core.policy import METHODS, WEBSOCKET, LaneSpec, Policy, Tier

_PATTERN = re.compile(r"(?:([A-Za-z]+)\s+)?(/[^*]*|(?=\*))(\*?)")
_KNOWN_METHODS = (*METHODS, WEBSOCKET, "QUERY", "TRACE")


def without_convertors(template: str) -> str:
    return re.sub(r"\{(\w+):\w+\}", r"{\1}", template)


class Exempt:
    """Marks an app that controls must not degrade, because operators use it to lift them."""


@dataclass(frozen=True, slots=True)
class Target:
    """One method of one route, as patterns see it."""

    method: str
    template: str
    handlers: Sequence[Any]
    lane: LaneSpec | None = None

    @property
    def exempt(self) -> bool:
        return any(isinstance(handler, Exempt) for handler in self.handlers)


@dataclass(frozen=True, eq=False, slots=True)
class Rule:
    policy: Policy
    text: str
    method: str | None = None
    path: str = ""
    prefix: bool = False
    endpoint: Any = None

    @classmethod
    def parse(cls, pattern: object, policy: Policy) -> "Rule":
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern must be a string such as 'GET /feed', not {pattern!r}")
        parts = _PATTERN.fullmatch(pattern.strip())
        if parts is None or not parts[2].isprintable():
            raise ValueError(
                f"pattern {pattern!r} must be an optional method and a path that starts with '/' "
                "and may end in '*', such as 'POST /orders' or '/checkout/*'"
            )
        method = parts[1] and parts[1].upper()
        if method is not None and method not in _KNOWN_METHODS:
            known = ", ".join(_KNOWN_METHODS)
            raise ValueError(f"pattern {pattern!r} has an unknown method; use one of {known}")
        if policy.cache is not None and method not in (None, "GET"):
            raise ValueError(f"cache= stores only GET responses, but the pattern is {pattern!r}")
        return cls(policy, repr(pattern), method, without_convertors(parts[2]), bool(parts[3]))

    @classmethod
    def marking(cls, endpoint: Any, policy: Policy) -> "Rule":
        if not callable(endpoint):
            raise TypeError(f"only an endpoint can be marked, not {endpoint!r}")
        name = getattr(endpoint, "__qualname__", type(endpoint).__qualname__)
        return cls(policy, f"the decorator on {name}()", endpoint=endpoint)

    @property
    def canonical(self) -> str:
        """The pattern in a form that is the same for all its spellings."""
        path = f"{self.path}*" if self.prefix else self.path.rstrip("/") or "/"
        return f"{self.method or ''} {path}".strip()

    def matches(self, target: Target) -> bool:
        if self.endpoint is not None:
            return any(handler == self.endpoint for handler in target.handlers)
        if self.method not in (None, target.method):
            return False
        template = target.template.rstrip("/")
        if self.prefix:
            return f"{template}/".startswith(self.path)
        return template == self.path.rstrip("/")

    def rank(self, target: Target) -> tuple[bool | int, ...]:
        """Return a sort key that is highest for the most specific rule."""
        literal = self.path == target.template
        length = len(self.path) if self.prefix else 0
        return self.endpoint is not None, not self.prefix, length, self.method is not None, literal


class Rules:
    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self.watchers: list[Callable[[], object]] = []
        """Callbacks to run after each change. If one raises ValueError, the change is undone."""
        self.critical_lane = False
        """A lane that is not a route has been declared critical."""
        self._adding: list[Rule] = []
        """The rules of the `add` call in progress, whose caller gets their errors."""
        self._logged_errors: set[str] = set()
        self._reviewed: set[Rule] = set()
        """The rules that `_warn_if_useless` has seen, so that none is warned of twice."""

    @property
    def any_critical(self) -> bool:
        return self.critical_lane or any(rule.policy.tier is Tier.CRITICAL for rule in self._rules)

    @property
    def declared(self) -> bool:
        return bool(self._rules)

    @property
    def need_engine(self) -> bool:
        """Whether any rule needs a guarded engine. Only caching works without one."""
        return any(rule.policy.cache is None or rule.policy.fallback for rule in self._rules)

    def add(self, rules: Iterable[Rule]) -> None:
        for rule in (rules := list(rules)):
            _check_fallback(rule)
        self._adding = rules
        before, self._rules = self._rules, [*self._rules, *self._adding]
        try:
            self._notify()
        except ValueError:
            self._rules = before
            self._notify()
            raise
        finally:
            self._adding = []

    @contextlib.contextmanager
    def applying(self, rule: Rule | None, *, running: bool) -> Iterator[None]:
        """Let a ValueError about `rule` through at start-up, or while that rule is being added.

        Otherwise the routes of the `running` app have changed. The error is then only logged, so
        that all other rules still apply.
        """
        try:
            yield
        except ValueError as error:
            if not running or rule in self._adding:
                raise
            if str(error) not in self._logged_errors:
                self._logged_errors.add(str(error))
                logger.error("A declaration does not fit the present routes: %s", error)

    def assign(self, targets: Sequence[Target], *, running: bool) -> list[Rule | None]:
        """The rule for each target. Raises ValueError for a pattern that matches none."""
        best: list[Rule | None] = [None] * len(targets)
        ties: dict[int, Rule] = {}
        for rule in self._rules:
            matched = [index for index, target in enumerate(targets) if rule.matches(target)]
            own = [targets[index] for index in matched]
            with self.applying(rule, running=running):
                check(rule, own, targets)
            # After start-up, a decorator may run just before the one that adds its route.
            if rule not in self._reviewed and (own or not running):
                self._reviewed.add(rule)
                _warn_if_useless(rule, own)
            for index in matched:
                target, rival = targets[index], best[index]
                if rival is None or rule.rank(target) > rival.rank(target):
                    best[index] = rule
                    ties.pop(index, None)
                elif rule.rank(target) == rival.rank(target) and rule.policy != rival.policy:
                    ties[index] = rule
        for index, rule in ties.items():
            target, rival = targets[index], best[index] or rule
            with self.applying(rule, running=running):
                raise ValueError(
                    f"{target.method} {target.template} is declared twice, by {rival.text} and by "
                    f"{rule.text}. Remove one, or make one more specific."
                )
        return best

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()


def check(rule: Rule, matched: Sequence[Target], targets: Sequence[Target]) -> None:
    if not matched and rule.endpoint is None:
        raise ValueError(f"pattern {rule.text} matches no route{_nearest(rule, targets)}")
    if matched and rule.policy.cache is not None and not _has_get(matched):
        raise ValueError(f"cache= stores only GET responses, but {rule.text} has no GET route")


def _check_fallback(rule: Rule) -> None:
    """A fallback function runs without the route's checks, so its author must have allowed that."""
    policy = rule.policy
    is_function = policy.fallback is not None and policy.fallback.reads_request
    if is_function and not (policy.fallback_is_public or policy.cache):
        raise ValueError(
            f"The fallback of {rule.text} is a function, which runs without any check that the "
            "route's dependencies or endpoint make. If anyone may see what it returns, write "
            "protect(..., fallback_is_public=True). For private data, use guard.cached(fallback=)."
        )


def _warn_if_useless(rule: Rule, matched: Sequence[Target]) -> None:
    if not matched:  # This is no error, as its router may be included only in some deployments.
        logger.warning("No route leads to %s, so it has no effect", rule.text)
    elif rule.policy.fallback is not None and rule.method is None and not _has_get(matched):
        logger.warning(
            "The fallback of %s is never used: beyond GET and HEAD, it answers only a method "
            "that the pattern names, as in '%s %s'",
            *(rule.text, matched[0].method, matched[0].template),
        )


def _has_get(targets: Sequence[Target]) -> bool:
    return any(target.method == "GET" for target in targets)


def _nearest(rule: Rule, targets: Sequence[Target]) -> str:
    names = {f"{t.method} {t.template}".lower(): f"{t.method} {t.template}" for t in targets}
    wanted = f"{rule.method or ''} {rule.path}".lower()
    close = difflib.get_close_matches(wanted, names, n=1, cutoff=0)
    return f"; the nearest is {names[close[0]]!r}" if close else "; the app has none"
