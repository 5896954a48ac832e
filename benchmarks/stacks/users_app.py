from integrations.fastapi_users.app import app, guard


@app.get("/culprit")
async def culprit():
    return {"culprit": guard.snapshot().diagnosis.culprit}
