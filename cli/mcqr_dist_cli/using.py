"""The commands that use a saved fit."""

from typing import Unpack

import click

import mcqr_dist
from mcqr_dist.options import FORMATS, IntervalKind, ReadOptions, TableFormat
from mcqr_dist.text import aligned, outlier_cells, printable
from mcqr_dist_cli.display import progress_display
from mcqr_dist_cli.shared import echo_json, interval_option, json_option, options_of

reading_options = options_of(ReadOptions)


def _load(path: str) -> "mcqr_dist.Fit":
    fit = mcqr_dist.load(path)
    if not fit.converged:
        click.echo(printable(f"Warning: {path} did not converge, so do not rely on it."), err=True)
    return fit


@click.command()
@click.argument("fit")
@click.option("--format", "style", type=click.Choice(FORMATS), default="table", show_default=True)
@click.option("--level", type=float, help="Another confidence level.")
@interval_option
def summary(fit: str, style: TableFormat, level: float | None, interval: IntervalKind | None) -> None:
    """Print a saved fit's coefficients, beside least squares."""
    result = _load(fit)
    click.echo(
        (result if level is None and interval is None else result.with_intervals(level, interval)).summary(style)
    )


@click.command()
@click.argument("fit")
@click.argument("data")
@click.option("--out", required=True, metavar="FILE", help="A .csv, .parquet or .zarr path.")
@click.option("--level", type=float, help="Add each response's prediction interval at this level, such as 0.9.")
@reading_options
def predict(fit: str, data: str, out: str, level: float | None, **reading: Unpack[ReadOptions]) -> None:
    """Write predictions for DATA, with residuals and ranks if it holds the responses."""
    with progress_display() as progress:
        rows = _load(fit).write_predictions(data, out, level, progress=progress, **reading)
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
        worst = _load(fit).outliers(data, top, progress=progress, **reading)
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
        _load(fit).report(data, out, progress=progress, **reading)
    click.echo(printable(f"Wrote {out}."))
