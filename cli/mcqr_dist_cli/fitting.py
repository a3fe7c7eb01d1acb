"""The commands that make data and fits, and print them."""

from typing import Any, Unpack

import click

import mcqr_dist
from mcqr_dist.options import FORMATS, NOISES, DataOptions, FitOptions, IntervalKind, TableFormat
from mcqr_dist.text import printable, rows_used
from mcqr_dist_cli.display import progress_display
from mcqr_dist_cli.shared import finish, formula_option, given, interval_option, json_option, load_fit, options_of
from mcqr_dist_cli.startup import pot_alone

verbose_option = click.option("--verbose", is_flag=True, help="Also say how the solver ended.")


@click.command()
@click.argument("data")
@formula_option
@options_of(FitOptions)
@click.option("--by", metavar="COL[,COL]", help="Fit each group of a table's rows on its own.")
@click.option("--out", metavar="FILE", help="Save the fit as JSON, or with --by a .csv, .parquet or .json table.")
@json_option
@verbose_option
def fit(
    data: str,
    formula: str | None,
    by: str | None,
    out: str | None,
    as_json: bool,
    verbose: bool,
    **options: Unpack[FitOptions],
) -> None:
    """Fit DATA, a zarr group or a table, and print the coefficients."""
    if by is not None and formula is None:
        raise click.UsageError('--by needs a table and a formula, such as --formula "y1 + y2 ~ x1 + C(g)".')
    if by is not None and verbose:
        raise click.UsageError("--verbose describes one fit, so it cannot go with --by.")
    result: mcqr_dist.Fit | mcqr_dist.GroupFits
    with pot_alone(), progress_display() as progress:
        if by is None or formula is None:
            result = mcqr_dist.fit(data, formula, out=out, progress=progress, **given(options))
        else:
            result = mcqr_dist.fit_by(data, formula, by=by, out=out, progress=progress, **given(options))
    finish(result, as_json, verbose)


@click.command()
@click.argument("fits", metavar="FIT...", nargs=-1, required=True)
@click.option("--format", "style", type=click.Choice(FORMATS), default="table", show_default=True)
@click.option("--level", type=float, help="Another confidence level.")
@interval_option
@verbose_option
def summary(
    fits: tuple[str, ...], style: TableFormat, level: float | None, interval: IntervalKind | None, verbose: bool
) -> None:
    """Print a saved fit's coefficients beside least squares, or several fits side by side."""
    from mcqr_dist.results.side_by_side import titles_of

    if verbose and (len(fits) > 1 or style == "csv"):
        raise click.UsageError("--verbose describes one fit in words, so it cannot go with several or with CSV.")
    restated = level is not None or interval is not None
    loaded = [fit.with_intervals(level, interval) if restated else fit for fit in map(load_fit, fits)]
    if len(loaded) == 1:
        click.echo(loaded[0].summary(style, verbose=verbose))
    else:
        click.echo(mcqr_dist.table(*loaded, names=titles_of(fits), format=style, intervals=restated))


@click.command()
@click.argument("data")
@click.option("--spatial-level", type=float, metavar="T", help="How far out the spatial quantile lies, from 0 to 1.")
@click.option(
    "--direction", metavar="U1,U2", type=lambda text: [*map(float, text.split(","))], help="Which way it lies."
)
@formula_option
@options_of(FitOptions)
@json_option
def compare(data: str, formula: str | None, as_json: bool, **options: Any) -> None:
    """Put MCQR's slopes beside the adaptive fit, coordinate-wise CQR, a spatial quantile and least squares."""
    with pot_alone(), progress_display() as progress:
        result = mcqr_dist.compare(data, formula, progress=progress, **given(options))
    finish(result, as_json)


@click.command()
@click.argument("table")
@click.argument("out", metavar="OUT.zarr")
@click.option("--formula", metavar="F", required=True, help='The model, such as "y1 + y2 ~ x + C(g)".')
@options_of(DataOptions)
def convert(table: str, out: str, formula: str, **options: Unpack[DataOptions]) -> None:
    """Encode TABLE once into a new zarr group, which fits read in parallel."""
    with progress_display() as progress:
        made = mcqr_dist.convert(table, out, formula, progress=progress, **options)
    click.echo(printable(f"Wrote {len(made['covariates']):,} covariates to {out}. {rows_used(**made)}"))


@click.command()
@click.argument("out", metavar="OUT.zarr")
@click.option("--rows", type=int, required=True)
@click.option("--covariates", default=7, show_default=True)
@click.option("--responses", default=2, show_default=True)
@click.option("--noise", type=click.Choice(NOISES), default="t2", show_default=True)
@click.option("--contamination", type=float, help="The outliers' share in the two mixtures.  [default: 0.1]")
@click.option("--seed", default=0, show_default=True)
def simulate(out: str, **options: Any) -> None:
    """Write data from the MCQR paper's design to a new zarr group."""
    with progress_display() as progress:
        mcqr_dist.simulate(out, progress=progress, **options)
    click.echo(f"Wrote {options['rows']:,} rows to {out}. Its `coef` attribute holds the true slopes.")
