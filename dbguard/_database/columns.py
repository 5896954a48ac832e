"""The column behind a filter: reading all its values, and seeing new ones written."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from dbguard._core.log import LogOnce
from dbguard._database.private import await_

BATCH = 1000
"""Rows that are fetched at a time."""
PAUSE = 0.0005
"""Seconds between batches, so that request threads get the GIL."""


class Column:
    """Implements `KeySource`."""

    def __init__(self, select: object, engine: Callable[[], Any]) -> None:
        if not isinstance(select, sa.Select) or len(select.selected_columns) != 1:
            raise TypeError("select must select one column, such as select(Product.id)")
        self._select = select
        self._engine = engine
        column = select.selected_columns[0]
        self._column = column.element if isinstance(column, sa.Label) else column
        self._convert: Callable[[Any], Any] = str
        with contextlib.suppress(NotImplementedError):
            if column.type.python_type.__name__ in ("int", "UUID"):
                self._convert = TypeAdapter(column.type.python_type).validate_python

    def convert(self, key: Any) -> Any:
        """The key as the column would give it, so that "007" is 7. May raise ValueError."""
        return self._convert(key)

    @property
    def is_async(self) -> bool | None:
        return None if (engine := self._engine()) is None else bool(engine.dialect.is_async)

    async def read(
        self, counted: Callable[[int], None], add: Callable[[Sequence[Any]], None]
    ) -> None:
        """Pass the row count to `counted`, then stream the values to `add` in batches."""
        rows = sa.select(sa.func.count()).select_from(self._select.order_by(None).subquery())

        def scan(pause: Callable[[], None]) -> None:
            with self._engine().connect() as connection:
                counted(connection.scalar(rows) or 0)
                with connection.execute(self._select.execution_options(yield_per=BATCH)) as result:
                    for keys in result.scalars().partitions(BATCH):
                        add(keys)
                        pause()

        if self.is_async:
            await sa.util.greenlet_spawn(scan, lambda: await_(asyncio.sleep(0)))
        else:
            scan(lambda: time.sleep(PAUSE))

    def watch(self, on_written: Callable[[list[Any]], None], log: LogOnce) -> Callable[[], None]:
        """Report what any engine writes to the column, until the returned function is called.

        The ORM's flushes are Core statements too.
        """

        def executed(connection: object, statement: Any, *details: Any) -> None:
            try:
                changes = getattr(statement, "is_insert", False) or getattr(
                    statement, "is_update", False
                )
                if changes and (written := self._written(details[-1].context)):
                    on_written(written)
            except Exception as error:  # It must not fail the app's write.
                log.problem("a written row could not be added", error)

        sa.event.listen(sa.Engine, "after_execute", executed)
        return lambda: sa.event.remove(sa.Engine, "after_execute", executed)

    def _written(self, context: Any) -> list[Any]:
        column: Any = self._column
        table = context.compiled.statement.table
        if getattr(getattr(column, "table", None), "fullname", None) != getattr(
            table, "fullname", ""
        ):
            return []
        name = re.compile(rf"{re.escape(column.key)}(_m\d+)?")  # Several rows in one VALUES.
        keys = [
            value
            for row in context.compiled_parameters
            for key, value in row.items()
            if name.fullmatch(key)
        ]
        if context.isinsert and column.primary_key:
            at = list(table.primary_key.columns.keys()).index(column.key)
            keys += [row[at] for row in context.inserted_primary_key_rows or () if row]
        return [key for key in keys if key is not None]
