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


def wilson_interval(percent: float, count: float, z: float = 1.959964) -> tuple[float, float]:
    """For the share of `count` independent images that were right. The default `z` gives 95%."""
    share, weight = percent / 100, z * z / count
    middle, half = share + weight / 2, max(share * (1 - share) * weight + weight**2 / 4, 0) ** 0.5
    return max(100 * (middle - half) / (1 + weight), 0), min(100 * (middle + half) / (1 + weight), 100)
