"""The process behind `mcqr-dist`."""

from mcqr_dist_cli.main import main
from mcqr_dist_cli.startup import few_collections


def run() -> None:
    with few_collections():
        main(prog_name="mcqr-dist")


if __name__ == "__main__":
    run()
