"""The guard's clock in a test."""

import time


class Clock:
    """Follows `virtual_time`, or real time if there is none, until it is stopped."""

    def __init__(self, virtual_time=None):
        self.skipped = 0.0
        self.stopped_at = None
        self._virtual_time = virtual_time
        self._read = virtual_time.read if virtual_time else time.monotonic

    def __call__(self):
        return (self.stopped_at or self._read()) + self.skipped

    def stop(self):
        """From now on only `skip` moves it. Sleeps still end, and find that no time has passed."""
        self.stopped_at = self._read()

    def skip(self, seconds):
        self.skipped += seconds
        if self._virtual_time:
            self._virtual_time.skip(seconds)
