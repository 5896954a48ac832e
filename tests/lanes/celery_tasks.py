"""The Celery example, with a task that has retries of its own."""

from tasks import celery


@celery.task(bind=True, autoretry_for=[LookupError], max_retries=2, default_retry_delay=0)
def flaky(self):
    key = f"tries {self.request.id}"
    celery.backend.client.append(key, f" {self.request.retries}")
    raise LookupError(f"tried{celery.backend.client.get(key).decode()}")
