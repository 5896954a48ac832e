"""REDIS_URL=redis://127.0.0.1 celery -A tasks worker --beat"""

import os
import time

from celery import Celery
from sqlalchemy import create_engine, text

from dbguard import Guard, Overloaded

REDIS = os.environ["REDIS_URL"]
engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
guard = Guard(engine, redis=REDIS)

celery = Celery(broker=REDIS, backend=REDIS)
celery.conf.beat_schedule = {"rebuild": {"task": "tasks.rebuild", "schedule": 3600}}


# Celery's decorator goes outside. A call with the arguments of the run that is alive returns None.
# Any other that cannot run raises Overloaded, and Celery tries it again.
@celery.task(autoretry_for=[Overloaded], retry_backoff=True, max_retries=None)
@guard.job("rebuild", limit=2, deadline=600)
def rebuild(seconds=1):
    with engine.connect() as connection:
        time.sleep(seconds)  # Stands in for the work.
        return connection.scalar(text("SELECT 'rebuilt'"))
