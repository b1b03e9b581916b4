"""How fast a run trains, and how much time lies behind its weights."""

import time
from typing import Any

from util import misc


class Stopwatch:
    def __init__(self) -> None:
        self.earlier: dict[str, float] | None = {}  # `spent` when the run resumed
        self._started, self._since = time.monotonic(), 0.0
        self._images, self._training_seconds = 0, 0.0

    def go_on(self) -> None:
        self._since = time.perf_counter()

    def pause(self, images: int) -> None:
        """After a step, so that evaluating and saving do not count toward the speed."""
        self._images += images
        self._training_seconds += time.perf_counter() - self._since

    def spent(self) -> dict[str, float] | None:
        """Seconds by hardware, over all starts. None if an earlier start kept no record."""
        if self.earlier is None:
            return None
        hardware = misc.backend().describe()
        return self.earlier | {hardware: round(self.earlier.get(hardware, 0) + time.monotonic() - self._started, 2)}

    def results(self) -> dict[str, Any]:
        return {
            "seconds": round(time.monotonic() - self._started, 1),
            "spent": self.spent(),
            "images_per_second": self._images / self._training_seconds if self._images else None,
        }
