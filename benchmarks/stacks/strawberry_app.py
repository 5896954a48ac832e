import strawberry
from strawberry.fastapi import GraphQLRouter

from benchmarks.stacks import HEAVY
from integrations.strawberry_app.app import Lanes, Mutation, Query, Schema, app, engine, guard


@strawberry.type(name="Query")
class WithReport(Query):
    @strawberry.field
    async def report(self) -> int:
        async with engine.connect() as connection:
            return await connection.scalar(HEAVY)


@app.get("/culprit")
async def culprit():
    return {"culprit": guard.snapshot().diagnosis.culprit}


app.include_router(GraphQLRouter(Schema(WithReport, Mutation, extensions=[Lanes])), prefix="/shop")
