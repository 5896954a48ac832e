"""gunicorn app:app --threads 64"""

import os

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from dbguard import Guard, Overloaded

TIERS = {"order": "critical"}
"""By endpoint. A request that waits takes a thread, so reads are protected by default."""


class LaneFlask(Flask):
    def full_dispatch_request(self):
        name = f"{request.method} {request.url_rule}" if request.url_rule else "unmatched"
        usual = "protected" if request.method in ("GET", "HEAD") else "normal"
        try:
            with guard.lane(name, TIERS.get(request.endpoint, usual), caller=request.remote_addr):
                return super().full_dispatch_request()
        except Overloaded:
            busy = {"detail": "The service is busy."}, 503, {"Retry-After": "2"}
            return self.finalize_request(busy)


app = LaneFlask(__name__, instance_path=os.getcwd())
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
db = SQLAlchemy(app)
with app.app_context():
    guard = Guard(db.engine, redis=os.environ.get("REDIS_URL"))
    db.session.execute(text("CREATE TABLE IF NOT EXISTS orders (city VARCHAR(40))"))
    db.session.commit()


@app.post("/orders/<city>")
def order(city):
    db.session.execute(text("INSERT INTO orders VALUES (:city)"), {"city": city})
    db.session.commit()
    return "", 201


@app.get("/sales/<city>")
def sales(city):
    query = text("SELECT count(*) FROM orders WHERE city = :city")
    return {"orders": db.session.scalar(query, {"city": city})}
