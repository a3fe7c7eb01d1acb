"""The commands that make data and fits."""

from typing import Any, Unpack

import click

import mcqr_dist
from mcqr_dist.options import NOISES, DataOptions, FitOptions
from mcqr_dist.text import printable, rows_used
from mcqr_dist_cli.display import progress_display
from mcqr_dist_cli.shared import finish, formula_option, given, json_option, options_of, out_option
from mcqr_dist_cli.startup import import_pot_alone


@click.command()
@click.argument("data")
@formula_option
@options_of(FitOptions)
@out_option
@json_option
def fit(data: str, formula: str | None, out: str | None, as_json: bool, **options: Unpack[FitOptions]) -> None:
    """Fit DATA, a zarr group or a table, and print the coefficients."""
    import_pot_alone()
    with progress_display() as progress:
        result = mcqr_dist.fit(data, formula, out=out, progress=progress, **given(options))
    finish(result, as_json)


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
    """Put MCQR's slopes beside coordinate-wise CQR, spatial quantile regression and least squares."""
    import_pot_alone()
    with progress_display() as progress:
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
