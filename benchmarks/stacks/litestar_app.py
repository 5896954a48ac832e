from litestar import get

from benchmarks.stacks import HEAVY
from integrations.litestar_app.app import app, engine, guard


@get("/report")
async def report() -> int:
    async with engine.connect() as connection:
        return await connection.scalar(HEAVY)


@get("/culprit")
async def culprit() -> dict:
    return {"culprit": guard.snapshot().diagnosis.culprit}


app.register(report)
app.register(culprit)
