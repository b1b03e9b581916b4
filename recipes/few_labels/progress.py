"""The time that is left, and what was decided by the clock, so that a start after a kill decides the same."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from util import misc
from util.files import to_json, write_text
from util.text import printable

Value = TypeVar("Value")


class Progress:
    def __init__(self, folder: Path, minutes: float, began: float) -> None:
        """`began` is this start's `time.monotonic()`."""
        self.folder, self.budget, self._file = folder, 60 * minutes, folder / "progress.json"
        self._kept: dict[str, Any] = json.loads(self._file.read_bytes()) if self._file.is_file() else {}
        self._began = began - self._kept.get("spent", 0)
        self.notes: list[str] = []
        if self._kept:
            self.say("continuing where the last start ended")

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        """Less a margin for starting Python, for saving, and for a machine whose speed drifts."""
        return 0.92 * self.budget - self.spent

    def decide(self, name: str, decision: Callable[[], Value]) -> Value:
        """Its result is plain JSON."""
        if name not in self._kept:
            self._kept[name] = decision()
            self.save()
        return self._kept[name]

    def keep_if_same(self, networks: list[str]) -> None:
        """Public weights may load on one start and not on the next. All that was decided is then void."""
        if self.decide("networks", lambda: networks) != networks:
            shutil.rmtree(self.folder)
            self._kept = {"networks": networks}

    def file_for(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}.pt"

    def counter(self, title: str, total: int) -> Callable[[int], None]:
        """A function that takes how many are done, and says so now and then."""
        began = said = time.monotonic()

        def count(done: int) -> None:
            nonlocal said
            if (now := time.monotonic()) - said > 20 and done < total:
                said, left = now, timedelta(seconds=round((now - began) * (total - done) / done))
                self.say(f"{title}: {done:,} of {total:,}, {left} left")

        return count

    def say(self, text: str) -> None:
        misc.say(f"[{timedelta(seconds=round(self.spent))}] {printable(text)}")
        self.save()

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.say(text)

    def save(self) -> None:
        write_text(self._file, to_json(self._kept | {"spent": self.spent}))
