"""Keeping a fit from falling silent while one long step, or its compilation, runs."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from hmmfix.learn.settings import Settings

_LONGEST_SILENCE = 3.0


class _Repeater:
    """Passes reports on, one at a time, and repeats the latest with the time since if no other comes."""

    def __init__(self, report: Callable[[str, int, int], object]) -> None:
        self._report, self._lock, self.is_over = report, threading.Lock(), threading.Event()
        self._latest, self._raised = ("starting", 0, 1), list[BaseException]()
        self._heard_at = self._said_at = time.monotonic()

    def __call__(self, description: str, done: int, total: int) -> None:
        with self._lock:
            if self._raised:  # A callback that ends the fit by raising must do so in the fit's own thread.
                raise self._raised.pop()
            self._latest = (description, done, total)
            self._heard_at = self._said_at = time.monotonic()
            self._report(*self._latest)

    def repeat(self) -> None:
        while not self.is_over.wait(_LONGEST_SILENCE / 6):
            with self._lock:
                if (now := time.monotonic()) - self._said_at > _LONGEST_SILENCE and not self._raised:
                    (description, *work), self._said_at = self._latest, now
                    try:
                        self._report(f"{description} ({now - self._heard_at:.0f} s in this step)", *work)  # type: ignore[call-arg]
                    except BaseException as error:
                        self._raised.append(error)


@contextlib.contextmanager
def reporting_steadily(settings: Settings) -> Iterator[Settings]:
    """Yield the settings with a `progress` that is called at least every few seconds."""
    if settings.progress is None:
        yield settings
        return
    repeater = _Repeater(settings.progress)
    thread = threading.Thread(target=repeater.repeat, name="hmmfix progress", daemon=True)
    thread.start()
    try:
        yield replace(settings, progress=repeater)
    finally:
        repeater.is_over.set()
        thread.join()
