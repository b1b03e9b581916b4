from typing import Self


class Metric(str):
    """The name of a metric that may pick the best checkpoint, and which way is better."""

    higher_is_better: bool

    def __new__(cls, name: str, higher_is_better: bool) -> Self:
        metric = super().__new__(cls, name)
        metric.higher_is_better = higher_is_better
        return metric

    def __getnewargs__(self) -> tuple[str, bool]:  # type: ignore[override]
        return str(self), self.higher_is_better
