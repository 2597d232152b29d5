"""Log messages about the progress of long work on data."""

import logging
import time
from datetime import timedelta

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 5.0


class ProgressLogger:
    """Logs progress at intervals, so a task that is shorter than one interval logs nothing.

    Args:
        description: The start of each message.
        total: The number of units of work, if it is known.
    """

    def __init__(self, description: str, total: int | None = None) -> None:
        self.description = description
        self.total = total
        self.completed = 0
        self.start_time = time.monotonic()
        self.last_log_time = self.start_time

    def advance(self, count: int = 1) -> None:
        """Record `count` more units of completed work."""
        self.completed += count
        now = time.monotonic()
        if now - self.last_log_time < LOG_INTERVAL_SECONDS or not self.completed:
            return
        self.last_log_time = now
        if self.total:
            seconds = (now - self.start_time) * (self.total / self.completed - 1)
            percent = 100 * self.completed // self.total
            remaining = timedelta(seconds=round(seconds))
            log.info("%s: %d%%, %s left", self.description, percent, remaining)
        else:
            log.info("%s: %s so far", self.description, f"{self.completed:,}")
