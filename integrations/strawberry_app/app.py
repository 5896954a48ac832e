"""uvicorn app:app"""

import contextlib
import inspect
import os

import strawberry
from fastapi import FastAPI
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine
from strawberry.extensions import SchemaExtension
from strawberry.fastapi import GraphQLRouter

from dbguard import Guard, GuardMiddleware, Overloaded

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db"))
guard = Guard(engine, redis=os.environ.get("REDIS_URL"))


class Lanes(SchemaExtension):
    """A lane for each root field, named by the schema. The fields beneath it share that."""

    def resolve(self, next_, root, info, *args, **kwargs):
        lanes, alias = vars(self).setdefault("lanes", {}), info.path.as_list()[0]
        if info.path.prev is None:
            tier = "critical" if info.operation.operation.value == "mutation" else "protected"
            lanes[alias] = guard.lane(f"{info.parent_type.name}.{info.field_name}", tier)
        with lanes[alias] if has_sync_resolver(info) else contextlib.nullcontext():
            result = next_(root, info, *args, **kwargs)
        return within(lanes[alias], result) if inspect.isawaitable(result) else result


def has_sync_resolver(info):
    field = info.parent_type.fields.get(info.field_name)
    definition = field and field.extensions.get("strawberry-definition")
    return bool(definition and definition.base_resolver and not definition.is_async)


async def within(lane, result):
    try:
        async with lane:
            return await result
    finally:
        if inspect.iscoroutine(result):
            result.close()  # If it was refused before it began.


class Schema(strawberry.Schema):
    """A refused query gets 503, and leaves no traceback in the log."""

    def process_errors(self, errors, execution_context=None):
        refused = [each for each in errors if isinstance(each.original_error, Overloaded)]
        for error in refused:
            error.message = "The service is busy."
        if refused and execution_context.operation_type.value == "query":
            response = execution_context.context["response"]
            response.status_code, response.headers["retry-after"] = 503, "2"
        super().process_errors([x for x in errors if x not in refused], execution_context)


@strawberry.type
class Query:
    @strawberry.field
    async def sales(self, city: str) -> int:
        query = text("SELECT count(*) FROM orders WHERE city = :city")
        async with engine.connect() as connection:
            return await connection.scalar(query, {"city": city})


@strawberry.type
class Mutation:
    @strawberry.mutation
    async def order(self, city: str) -> bool:
        async with engine.begin() as connection:
            await connection.execute(text("INSERT INTO orders VALUES (:city)"), {"city": city})
        return True


@contextlib.asynccontextmanager
async def lifespan(app):
    async with engine.begin() as connection:
        await connection.execute(text("CREATE TABLE IF NOT EXISTS orders (city VARCHAR(40))"))
    yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
app.add_middleware(GuardMiddleware, guard=guard)
app.include_router(GraphQLRouter(Schema(Query, Mutation, extensions=[Lanes])), prefix="/graphql")
