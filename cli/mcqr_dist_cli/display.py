"""Progress on standard error: one live line on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from mcqr_dist.progress import Listener, Progress

_LOG_SECONDS = 1.0


@contextmanager
def progress_display() -> Iterator[Listener]:
    if not sys.stderr.isatty():
        yield _Log()
        return
    from rich.console import Console
    from rich.progress import Progress as Bar
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Bar(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        line = bar.add_task("starting", total=None)
        yield lambda progress: bar.update(line, description=str(progress))


class _Log:
    """Writes each stage's first line, then at most one a second."""

    def __init__(self) -> None:
        self.start = self.written = time.monotonic()
        self.stage = ""

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.stage != self.stage or now - self.written >= _LOG_SECONDS or progress.done == progress.total:
            print(f"[{timedelta(seconds=round(now - self.start))}] {progress}", file=sys.stderr, flush=True)
            self.stage, self.written = progress.stage, now
