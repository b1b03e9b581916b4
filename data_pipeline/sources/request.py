"""What a caller wants of a data set, and so what becomes of labels that are faulty or in doubt."""

from dataclasses import dataclass, field
from typing import Literal

from data_pipeline.options import SourceOptions
from util.errors import UsageError

LabelUse = Literal["needed", "optional", "ignored", "raw"]  # raw labels are needed, and need not be classes


class LabelFault(UsageError):
    """The images could be used, but not their labels."""


@dataclass(frozen=True)
class Request:
    """See `open_source`."""

    options: SourceOptions = field(default_factory=SourceOptions)
    labels: LabelUse | None = None
    scoring: bool = False
    names_train: bool = False  # whether the path is itself named as a training split

    @property
    def refuses_faults(self) -> bool:
        return self.labels in ("needed", "raw", None)

    @property
    def needs_labels(self) -> bool:
        return self.labels in ("needed", "raw")

    def give_up_labels(self, fault: str, notes: list[str]) -> None:
        """Refuses the data if its labels matter. Otherwise the caller goes on without them."""
        if self.refuses_faults:
            raise LabelFault(fault)
        if self.labels == "optional":
            notes.append(f"going on without these labels, which this recipe does not need: {fault}")

    def keeps_despite(self, doubt: str, notes: list[str]) -> bool:
        """Whether to keep labels that may not be classes. If not, they are given up."""
        if self.options.lenient_data or self.labels is None:
            notes.append(doubt)
            return True
        self.give_up_labels(f"{doubt} If they are classes after all, give --lenient_data", notes)
        return False


AS_FOUND = Request()
