"""What runs on each host and in each batch job: a crew of workers.

A job reads its keys from a file and runs until it is ended or loses the scheduler. Without `--keys`, standard
input brings the keys and then each new number of workers, and closing it ends them all.
"""

import argparse
import json
import os
import signal
import threading
from pathlib import Path

from mcqr_dist.cluster.crew import Crew


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--keys", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--memory-limit", default="auto")
    parser.add_argument("--local-directory")
    options, _ = parser.parse_known_args()  # dask-jobqueue adds options that only `dask worker` has a use for
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.local_directory:
        Path(options.local_directory).mkdir(parents=True, exist_ok=True)
    try:
        with Crew(options.local_directory) as crew:
            if options.keys:
                crew.direct(options.address, options.keys.read_text(), options.memory_limit, "INFO")
                crew.scale(options.workers)
            else:
                threading.Thread(target=_obey, args=(crew, options), daemon=True).start()
            crew.failed.wait()
            raise SystemExit("Stopping, because a worker could not start.")
    except KeyboardInterrupt:
        pass


def _obey(crew: Crew, options: argparse.Namespace) -> None:
    try:
        with os.fdopen(0, closefd=False) as orders:
            crew.direct(options.address, json.loads(orders.readline()), options.memory_limit, "INFO")
            for line in orders:
                crew.scale(int(line))
    finally:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


if __name__ == "__main__":
    main()
