from benchmarks.stacks import HEAVY
from integrations.flask_app.app import app, db, guard


@app.get("/report")
def report():
    return {"rows": db.session.scalar(HEAVY)}


@app.get("/culprit")
def culprit():
    return {"culprit": guard.snapshot().diagnosis.culprit}
