"""Tells databases apart by how their engines connect, in a way that all processes agree on."""

import gc
import os
import re
import secrets
import weakref
from collections.abc import Mapping
from typing import Any

from sqlalchemy.engine import Engine

from dbguard._core.tags import digest
from dbguard._core.values import SCALARS
from dbguard._database import private

_SELECT_NOTHING = ("password", "application_name")
"""Arguments of the drivers that may differ between workers which see the same rows."""
_keys = weakref.WeakKeyDictionary[Any, str]()


def identity_of(engine: Engine, *, exact: bool = True) -> str:
    """Text that is the same for all engines of one database, whatever their driver and user."""
    url = engine.url
    if engine.dialect.name == "sqlite":
        return os.path.realpath(url.database or "")
    host = url.host or url.query.get("host")
    if not exact:  # As in stored format 1.
        return f"{host}/{url.database}"
    host = "localhost" if host in ("127.0.0.1", "::1") else host
    schemas = re.findall(r"search_path=\S+", str(url.query.get("options", "")))
    return " ".join([f"{host}{port_of(engine)}/{url.database}", *schemas])


def port_of(engine: Engine) -> str:
    """Empty for a usual port, so that writing it out changes nothing."""
    return "" if engine.url.port in (None, 3306, 5432) else f":{engine.url.port}"


def reader_of(engine: Engine) -> str:
    """A digest of the database, and of the user, schema map and options that choose its rows."""
    return digest(repr([_login_of(engine), schema_map(engine.get_execution_options())]))


def schema_map(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    schemas = options.get("schema_translate_map") or {}
    # SQLAlchemy adds the key "_none" to the app's dict when it first uses that.
    return sorted((str(old), str(new)) for old, new in schemas.items() if old != "_none")


def _login_of(engine: Engine) -> str:
    from_url = engine.dialect.create_connect_args(engine.url)[1]
    arguments = private.connect_arguments(engine.pool) or {}
    given = {name: each for name, each in arguments.items() if from_url.get(name) != each}
    options = _plain({**engine.url.query, **given})
    return digest(repr([identity_of(engine), engine.url.username, options]))


def key_of(engine: Engine) -> str:
    """The engine's part of a cache key. It holds in this process alone if no URL names its rows."""
    if (key := _keys.get(engine.dialect)) is None:
        named = not is_in_memory(engine) and private.connect_arguments(engine.pool) is not None
        key = _keys.setdefault(engine.dialect, _login_of(engine) if named else secrets.token_hex())
    return key


def is_in_memory(engine: Engine) -> bool:
    """Whether closing the engine's connections would lose the database."""
    name = engine.url.database or ":memory:"
    in_memory = ":memory:" in name or engine.url.query.get("mode") == "memory"
    return engine.dialect.name == "sqlite" and in_memory


def only_engine() -> Engine | None:
    """An engine of this process, if it has some and they are all for one database."""
    # SQLAlchemy keeps no list of its engines.
    gc.collect()
    engines = [each for each in gc.get_objects() if type(each) is Engine and "url" in vars(each)]
    return min(engines, key=reader_of) if len(set(map(identity_of, engines))) == 1 else None


def _plain(value: Any) -> object:
    """The strings and numbers in a driver's arguments. An SSL context, say, is left out."""
    if not isinstance(value, dict):
        return value if type(value) in SCALARS or type(value) is tuple else None
    kept = ((str(k), _plain(v)) for k, v in value.items() if k not in _SELECT_NOTHING)
    return sorted(pair for pair in kept if pair[1])
