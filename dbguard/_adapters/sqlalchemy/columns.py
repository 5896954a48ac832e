"""The column behind a filter: reading all its values, and seeing the ORM write new ones."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.orm.exc import UnmappedColumnError

from dbguard._adapters.sqlalchemy.private import await_
from dbguard._core.log import LogOnce

BATCH = 1000
PAUSE = 0.0005
"""Seconds between batches, in which requests get the interpreter."""


class Column:
    """Implements `KeySource`."""

    def __init__(self, select: object, engine: Callable[[], Any]) -> None:
        if not isinstance(select, sa.Select) or len(select.selected_columns) != 1:
            raise TypeError("select must select one column, such as select(Product.id)")
        self._select = select
        self._engine = engine
        column = select.selected_columns[0]
        self._column = column.element if isinstance(column, sa.Label) else column
        self._attributes: weakref.WeakKeyDictionary[Mapper[Any], str | None] = (
            weakref.WeakKeyDictionary()
        )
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
        """Streamed, so that memory does not grow with the table."""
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
        """Report what any session flushes to the column, until the returned function is called."""

        def flushed(session: Session, _: object) -> None:
            try:
                rows = (*session.new, *session.dirty)
                if written := [value for row in rows for value in self._written(row)]:
                    on_written(written)
            except Exception as error:  # It must not fail the app's write.
                log.problem("a flushed row could not be added", error)

        sa.event.listen(Session, "after_flush", flushed)
        return lambda: sa.event.remove(Session, "after_flush", flushed)

    def _written(self, row: object) -> Sequence[Any]:
        state: Any = sa.inspect(row)
        mapper = state.mapper
        if mapper not in self._attributes:
            try:
                self._attributes[mapper] = mapper.get_property_by_column(self._column).key
            except UnmappedColumnError:
                self._attributes[mapper] = None
        name = self._attributes[mapper]
        if name is None or name not in state.dict:
            return ()
        return [state.dict[name]] if state.pending else state.attrs[name].history.added
