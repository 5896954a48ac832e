"""REDIS_URL=redis://127.0.0.1 celery -A tasks worker --beat"""

import os
import time

from celery import Celery, Task
from celery.exceptions import Retry
from sqlalchemy import create_engine, text

from dbguard import Guard, Overloaded

REDIS = os.environ["REDIS_URL"]
engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
guard = Guard(engine, redis=REDIS)


class LaneTask(Task):
    """Gives every task a lane. One that the operator has degraded goes back to the broker."""

    def __call__(self, *args, **kwargs):
        try:
            with guard.lane(f"task {self.name}", tier="background"):
                return super().__call__(*args, **kwargs)
        except Overloaded as refusal:
            if self.request.called_directly or self.request.is_eager:
                raise
            # The task has not started. `self.retry` would use up one of its own retries.
            again = self.signature_from_request(countdown=2, retries=self.request.retries)
            again.apply_async()
            raise Retry(exc=refusal, when=2, sig=again) from None


celery = Celery(broker=REDIS, backend=REDIS, task_cls=LaneTask)
celery.conf.beat_schedule = {"rebuild": {"task": "tasks.rebuild", "schedule": 3600}}


@celery.task
def export(city):
    with engine.connect() as connection:
        return connection.scalar(text("SELECT 'exported ' || :city"), {"city": city})


# A job's runs never overlap. Celery's decorator goes outside. A call with the arguments of the run
# that is alive returns None. Any other that cannot run raises Overloaded, and is tried again.
@celery.task(autoretry_for=[Overloaded], retry_backoff=True, max_retries=None)
@guard.job("rebuild", limit=2, deadline=600)
def rebuild(seconds=1):
    with engine.connect() as connection:
        time.sleep(seconds)  # Stands in for the work.
        return connection.scalar(text("SELECT 'rebuilt'"))
