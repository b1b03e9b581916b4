"""A progress bar on a terminal, and plain lines in a log file."""

import sys
import time
from datetime import timedelta

from tqdm import tqdm

from util import misc


class ProgressBar:
    def __init__(self, title: str, done: int, steps: int, steps_left_in_run: int) -> None:
        self.title, self.done, self.steps, self.left = title, done, steps, steps_left_in_run
        self.meters = misc.MetricLogger()
        self.pace, self.last_time = misc.SmoothedValue(window_size=5), time.perf_counter()
        self.bar = None
        if misc.is_main_process() and sys.stdout.isatty():
            layout = "{desc} {bar:16} {n}/{total}{postfix}"
            self.bar = tqdm(desc=title, initial=done, total=steps, bar_format=layout, file=sys.stdout, leave=False)

    def advance(self, steps: int, images: int, recent: dict[str, list[float]]) -> None:
        now = time.perf_counter()
        seconds, self.last_time = now - self.last_time, now
        self.done, self.left = self.done + steps, self.left - steps
        self.pace.update(seconds / steps)
        for name, values in recent.items():
            for value in values:
                self.meters.update(**{name: value})
        meters = self.meters.meters
        # A GAN's two losses say more than their sum.
        left_out = {"lr", "loss", "grad_norm"} if any(name.endswith("_grad_norm") for name in meters) else {"lr"}
        parts = [
            *(f"{name} {meter.avg:.4f}" for name, meter in meters.items() if name not in left_out),
            *(f"lr {lr:.2e}" for lr in recent.get("lr", [])[-1:]),
            f"{images / seconds:,.0f} images/s",
            f"memory {misc.backend().memory_bytes() / 1e9:.2f} GB",
            f"{timedelta(seconds=round(self.pace.median * max(self.left, 0)))} left",
        ]
        if self.bar is None:
            misc.say(f"{self.title}  {self.done}/{self.steps}  {'  '.join(parts)}")
        else:
            self.bar.n = self.done
            self.bar.set_postfix_str("  ".join(parts))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
