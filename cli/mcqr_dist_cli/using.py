"""The commands that use a saved fit."""

from typing import Unpack

import click

from mcqr_dist.options import ReadOptions
from mcqr_dist.text import aligned, outlier_cells, printable
from mcqr_dist_cli.display import progress_display
from mcqr_dist_cli.shared import echo_json, json_option, load_fit, options_of

reading_options = options_of(ReadOptions)


@click.command()
@click.argument("fit")
@click.argument("data")
@click.option("--out", required=True, metavar="FILE", help="A .csv, .parquet or .zarr path.")
@click.option("--level", type=float, help="Add each response's prediction interval at this level, such as 0.9.")
@reading_options
def predict(fit: str, data: str, out: str, level: float | None, **reading: Unpack[ReadOptions]) -> None:
    """Write predictions for DATA, with residuals and ranks if it holds the responses."""
    with progress_display() as progress:
        rows = load_fit(fit).write_predictions(data, out, level, progress=progress, **reading)
    click.echo(printable(f"Wrote {rows:,} rows to {out}."))


@click.command()
@click.argument("fit")
@click.argument("data")
@click.option("--top", default=10, show_default=True, metavar="K")
@reading_options
@json_option
def outliers(fit: str, data: str, top: int, as_json: bool, **reading: Unpack[ReadOptions]) -> None:
    """List the rows of DATA that the fit explains worst. Rows count from 0."""
    with progress_display() as progress:
        worst = load_fit(fit).outliers(data, top, progress=progress, **reading)
    if as_json:
        echo_json(worst)
    else:
        click.echo(aligned(outlier_cells(worst), 3))


@click.command()
@click.argument("fit")
@click.argument("data")
@click.option("--out", required=True, metavar="FILE.html")
@reading_options
def report(fit: str, data: str, out: str, **reading: Unpack[ReadOptions]) -> None:
    """Write a self-contained HTML page about the fit on DATA."""
    with progress_display() as progress:
        load_fit(fit).report(data, out, progress=progress, **reading)
    click.echo(printable(f"Wrote {out}."))
