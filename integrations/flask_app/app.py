"""gunicorn app:app --threads 64"""

import contextlib
import os

from flask import Flask, g, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text
from werkzeug.exceptions import HTTPException

from dbguard import Guard, Overloaded

TIERS = {"order": "critical"}
"""By endpoint. A request that waits takes a thread, so reads are protected by default."""


class LaneFlask(Flask):
    def full_dispatch_request(self):
        with contextlib.ExitStack() as g.lane:
            return super().full_dispatch_request()

    def preprocess_request(self):
        name = f"{request.method} {request.url_rule}" if request.url_rule else "unmatched"
        usual = "protected" if request.method in ("GET", "HEAD") else "normal"
        tier = TIERS.get(request.endpoint, usual)
        g.lane.enter_context(guard.lane(name, tier, caller=request.remote_addr))
        return super().preprocess_request()

    def handle_user_exception(self, error):
        """Ends the lane first, since only that knows whether a 503 would be true."""
        if isinstance(error, HTTPException):
            return super().handle_user_exception(error)
        try:
            with g.lane:
                raise error
        except Exception as outcome:
            return super().handle_user_exception(outcome)


app = LaneFlask(__name__, instance_path=os.getcwd())
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
db = SQLAlchemy(app)
with app.app_context():
    guard = Guard(db.engine, redis=os.environ.get("REDIS_URL"))
    db.session.execute(text("CREATE TABLE IF NOT EXISTS orders (city VARCHAR(40))"))
    db.session.commit()


@app.errorhandler(Overloaded)
def busy(refusal):
    return {"detail": "The service is busy."}, 503, {"Retry-After": "2"}


@app.post("/orders/<city>")
def order(city):
    db.session.execute(text("INSERT INTO orders VALUES (:city)"), {"city": city})
    db.session.commit()
    return "", 201


@app.get("/sales/<city>")
def sales(city):
    query = text("SELECT count(*) FROM orders WHERE city = :city")
    return {"orders": db.session.scalar(query, {"city": city})}
