"""The commands about uncertainty."""

from typing import Any

import click

import mcqr_dist
from mcqr_dist.options import BOOTSTRAPS, FitOptions
from mcqr_dist_cli.display import progress_display
from mcqr_dist_cli.shared import (
    echo_json,
    finish,
    formula_option,
    given,
    interval_option,
    json_option,
    options_of,
    out_option,
)
from mcqr_dist_cli.startup import pot_alone


@click.command()
@click.argument("data")
@click.option("--replicates", type=int, required=True, metavar="B")
@click.option("--kind", type=click.Choice(BOOTSTRAPS), help="[default: refit up to 20,000 rows, then multiplier]")
@interval_option
@click.option("--from", "from_fit", metavar="FIT", help="Take the formula and options from this saved fit.")
@click.option("--first-replicate", default=0, metavar="K", help="Number the replicates from K, for a job array.")
@formula_option
@options_of(FitOptions)
@out_option
@json_option
def bootstrap(data: str, formula: str | None, out: str | None, as_json: bool, **options: Any) -> None:
    """Fit DATA with bootstrap standard errors. With --out, the same command resumes after an interruption."""
    with pot_alone(), progress_display() as progress:
        result = mcqr_dist.bootstrap(data, formula, out=out, progress=progress, **given(options))
    finish(result, as_json)


@click.command()
@click.argument("parts", nargs=-1, required=True, metavar="BOOT...")
@out_option
@json_option
def merge(parts: tuple[str, ...], out: str | None, as_json: bool) -> None:
    """Join bootstraps that hold different replicates of the same run."""
    finish(mcqr_dist.merge(*parts, out=out), as_json)


@click.command()
@click.argument("fit")
@click.argument("hypothesis")
@json_option
def test(fit: str, hypothesis: str, as_json: bool) -> None:
    """Wald test of a term, such as "C(g)", or of equations, such as "y1[x] = y2[x]". "a, b" tests both at once."""
    result = mcqr_dist.load(fit).test(hypothesis)
    if as_json:
        echo_json(result.to_dict())
    else:
        click.echo(result)
