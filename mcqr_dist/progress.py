"""What a long job says about itself while it runs."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple


class Progress(NamedTuple):
    stage: str
    done: int = 0  # passes, replicates or rows so far in this stage
    total: int | None = None  # when the stage knows where it ends
    moment: float | None = None  # the size of UᵀπX, in standard errors
    seconds_left: float | None = None
    unit: str = "pass"

    def __str__(self) -> str:
        count = f"{self.unit} {self.done:,}" if self.total is None else f"{self.done:,} of {self.total:,}"
        details = [count] if self.done or self.total else []
        if self.moment is not None:
            details.append(f"UᵀπX {self.moment:.3g} standard errors")
        if self.seconds_left is not None:
            details.append(f"{timedelta(seconds=round(self.seconds_left))} left")
        return f"{self.stage}: {', '.join(details)}" if details else self.stage


Listener = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """Listen to nothing."""
