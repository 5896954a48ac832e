"""The SQL of each operation. One that finds the file locked half-way is safe to run again."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from sqlite3 import Connection

from dbguard._shared.store import BRIEF, COMPARED, KEY_COST, PAGE, Field, Part, Record

_AMONG = "key IN (SELECT value FROM json_each(?))"


def get(keys: Sequence[str], now: float, db: Connection) -> list[bytes | None]:
    query = f"SELECT key, value FROM items WHERE {_AMONG} AND expires > ?"
    return list(map(dict(db.execute(query, (_listed(keys), now))).get, keys))


def add(keys: Sequence[str], value: bytes, lasts: float, now: float, db: Connection) -> list[bytes]:
    db.execute(
        "INSERT INTO items (key, expires, value) SELECT value, ?, ? FROM json_each(?) WHERE true "
        "ON CONFLICT (key) DO UPDATE SET expires = max(expires, excluded.expires), "
        "value = CASE WHEN expires > ? THEN value ELSE excluded.value END",
        (now + lasts, value, _listed(keys), now),
    )
    return [value if each is None else each for each in get(keys, now, db)]


def put(
    key: str,
    value: bytes,
    lasts: float,
    expect: Mapping[str, bytes],
    part: Part | None,
    now: float,
    db: Connection,
) -> bool:
    rank = now + lasts if lasts < math.inf else now
    if others := expect.keys() - {key}:
        db.execute(
            "UPDATE items SET expires = max(expires, ?), part = coalesce(?, part), "
            f"rank = max(coalesce(rank, 0), ?) WHERE {_AMONG} AND expires > ?",
            (now + lasts, part if lasts > BRIEF else None, rank + 0.001, _listed(others), now),
        )
    starts = json.dumps({name: each[:COMPARED].hex().upper() for name, each in expect.items()})
    stored = db.execute(
        "REPLACE INTO items SELECT ?, ?, ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM json_each(?) AS e "
        "LEFT JOIN items ON items.key = e.key AND expires > ? "
        f"WHERE hex(substr(items.value, 1, {COMPARED})) != e.value)",
        (key, now + lasts, part, rank, value, starts, now),
    )
    return stored.rowcount > 0


def delete(keys: Sequence[str], db: Connection) -> bool:
    return bool(db.execute(f"DELETE FROM items WHERE {_AMONG}", (_listed(keys),)))


def tidy(bounds: Mapping[Part, int], now: float, db: Connection) -> bool:
    db.execute("DELETE FROM items WHERE expires <= ?", (now,))
    query = (
        f"DELETE FROM items WHERE key IN (SELECT key FROM (SELECT key, sum({KEY_COST} + "
        "length(value)) OVER (ORDER BY rank DESC, key) AS total FROM items WHERE part = ?) "
        "WHERE total > ?)"
    )
    return bool(db.executemany(query, bounds.items()))


def post(
    board: str,
    fields: Mapping[str, bytes | None],
    lasts: float,
    replace: bool,
    now: float,
    db: Connection,
) -> bool:
    db.execute("DELETE FROM fields WHERE expires <= ?", (now,))
    rows = [(board, name, 0 if x is None else now + lasts, x) for name, x in fields.items()]
    if rows:
        db.execute(
            f"INSERT INTO fields VALUES {', '.join(['(?, ?, ?, ?)'] * len(rows))} "
            "ON CONFLICT (board, name) DO UPDATE SET expires = excluded.expires, "
            "value = excluded.value WHERE ? OR excluded.value IS NULL",
            (*chain(*rows), replace),
        )
    return True


def read(board: str, now: float, db: Connection) -> dict[str, Field]:
    query = "SELECT name, value, expires FROM fields WHERE board = ? AND expires > ?"
    return {name: Field(x, expires - now) for name, x, expires in db.execute(query, (board, now))}


def append(worker: str, kind: str, body: str, deleting: Sequence[str], db: Connection) -> int:
    row = (worker, kind, body, _listed(deleting))
    return db.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0


def records(after: int, db: Connection) -> list[Record]:
    query = "SELECT position, position - 1, worker, kind, body FROM records WHERE position > ?"
    return [Record(*row) for row in db.execute(f"{query} ORDER BY 1 LIMIT {PAGE}", (after,))]


def newest(db: Connection) -> int:
    return db.execute("SELECT max(position) FROM records").fetchall()[0][0] or 0


def _listed(keys: Iterable[str]) -> str:
    return json.dumps(list(keys))
