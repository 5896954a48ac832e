"""The least that any guard must do, as a floor for dbguard's overhead. It protects nothing."""

import threading
from contextvars import ContextVar
from time import monotonic

_request = ContextVar("request", default=None)


def middleware(app):
    """Tells the hooks which request is running, and sees its response go by."""

    async def marking(scope, receive, send):
        def watch(message):
            scope["seen"] = message["type"]
            return send(message)

        token = _request.set(scope)
        try:
            await app(scope, receive, watch)
        finally:
            _request.reset(token)

    return marking


def hook(engine):
    """Counts connections under a lock, and times statements."""
    engine, lock, held, took = getattr(engine, "sync_engine", engine), threading.Lock(), {}, [0]
    pool, dialect = engine.pool, engine.dialect
    connect, put_back, execute = pool.connect, pool._do_return_conn, dialect.do_execute

    def counted():
        connection = connect()
        with lock:
            held[connection._connection_record] = _request.get()
        return connection

    def returned(record):
        with lock:
            del held[record]
        put_back(record)

    def timed(cursor, text, parameters, context=None):
        began = monotonic()
        execute(cursor, text, parameters, context)
        took[0] += monotonic() - began

    pool.connect, pool._do_return_conn, dialect.do_execute = counted, returned, timed
