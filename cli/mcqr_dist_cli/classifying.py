"""The `classify` commands."""

from typing import Any, Unpack

import click

import mcqr_dist
from mcqr_dist.files import guard_output
from mcqr_dist.minimax.options import ClassifierOptions
from mcqr_dist.options import ReadOptions, WhereOptions, declared
from mcqr_dist.text import printable
from mcqr_dist_cli.display import progress_display
from mcqr_dist_cli.shared import NOT_CONVERGED, given, json_option, options_of, out_option


@click.group()
def classify() -> None:
    """Fit and use the minimax risk classifier."""


@classify.command()
@click.argument("data")
@click.option("--formula", metavar="F", help='The model for a table, such as "kind ~ x + C(g)".  [default: label ~ .]')
@options_of(ClassifierOptions)
@options_of(ReadOptions)
@options_of(WhereOptions)
@out_option
@json_option
def fit(data: str, formula: str | None, out: str | None, as_json: bool, **options: Any) -> None:
    """Learn from DATA, a zarr group or a table, and print bounds on the error rate."""
    if out is not None:
        guard_output(out, "classifier", data)
    model = {name: options.pop(name) for name in options.keys() & declared(ClassifierOptions)}
    classifier = mcqr_dist.MinimaxRiskClassifier(**given(model))
    with progress_display() as progress:
        classifier.fit(data, formula=formula, progress=progress, **given(options))
    if out is not None:
        classifier.save(out)
    click.echo(classifier.to_json().rstrip() if as_json else classifier.summary())
    if not classifier.converged_:
        raise SystemExit(NOT_CONVERGED)


@classify.command()
@click.argument("model")
@click.argument("data")
@click.option("--out", metavar="FILE", required=True, help="A .csv, .parquet or .zarr path.")
@click.option("--randomized", is_flag=True, help="Draw each prediction from the probabilities.")
@click.option("--seed", type=int, help="Seed for those draws, which it turns on.  [default: 0]")
@options_of(ReadOptions)
def predict(
    model: str, data: str, out: str, randomized: bool, seed: int | None, **reading: Unpack[ReadOptions]
) -> None:
    """Write the most probable class of each row of DATA, and the probabilities, under a saved MODEL."""
    guard_output(out, "predictions", data)
    classifier = mcqr_dist.MinimaxRiskClassifier.load(model)
    with progress_display() as progress:
        seed = (seed or 0) if randomized else seed
        rows = classifier.write_predictions(data, out, seed=seed, progress=progress, **reading)
    click.echo(printable(f"Wrote {rows:,} predictions to {out}."))
