"""The entry point, and the exit status of each kind of failure."""

import io
import logging
import signal
import sys

import click

from mcqr_dist import InputError, MCQRError
from mcqr_dist.text import printable
from mcqr_dist_cli import classifying, clusters, fitting, inferring, using
from mcqr_dist_cli.shared import show_warnings_plainly


class _Commands(click.Group):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # as for standard error, in a narrow code page
        return super().parse_args(context, arguments)

    def invoke(self, context: click.Context) -> object:
        show_warnings_plainly()
        logging.disable(logging.ERROR)  # Dask logs tracebacks for the failures that are explained below in a line
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch system's stop cleans up as Ctrl-C does
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (MCQRError, OSError, MemoryError) as error:
            click.echo("Error: " + "\n".join(map(printable, (str(error) or repr(error)).splitlines())), err=True)
            raise SystemExit(2 if isinstance(error, InputError) else 1) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mcqr-dist")
def main() -> None:
    """Robust regression with several responses, on data of any size."""


for module in (fitting, inferring, using):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)
main.add_command(clusters.cluster)
main.add_command(classifying.classify)
