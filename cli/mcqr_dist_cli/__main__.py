"""The process behind `mcqr-dist`. On small data most of its time is imports, so it trims those."""

import gc
import sys

from mcqr_dist_cli.main import main


def run() -> None:
    gc.set_threshold(100_000)
    if "classify" not in sys.argv:
        # POT takes a second longer to import if it finds these, and `emd` has no use for them.
        sys.modules.update(sklearn=None, networkx=None)  # type: ignore[call-overload]
    try:
        main(prog_name="mcqr-dist")
    finally:
        gc.freeze()  # or the exit would search every module for cycles


if __name__ == "__main__":
    run()
