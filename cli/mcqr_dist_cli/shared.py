"""Options and endings that several commands share."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import cast

import click
from click.core import ParameterSource

import mcqr_dist
from mcqr_dist.files import json_text
from mcqr_dist.options import INTERVALS, declared
from mcqr_dist.text import printable

NOT_CONVERGED = 3

CommandBody = Callable[..., None]


def options_of(kind: type) -> Callable[[CommandBody], CommandBody]:
    """A click option for each documented key of a TypedDict of options."""

    def decorate(command: CommandBody) -> CommandBody:
        for name, option in reversed(declared(kind).items()):
            if not option.help:
                continue
            flag, is_flag = name.replace("_", "-"), isinstance(option.default, bool)
            scalar = next((one for one in (bool, int, float) if option.types == (one,)), str)
            command = click.option(
                f"--{flag}/--no-{flag}" if option.default is True else f"--{flag}",
                type=click.Choice(option.choices) if option.choices else scalar,
                default=option.default,
                show_default=bool(option.default),
                is_flag=is_flag,
                multiple=option.repeatable,
                metavar=option.metavar,
                help=option.help,
            )(command)
        return command

    return decorate


def given[Keywords: Mapping[str, object]](options: Keywords) -> Keywords:
    """The options that the user typed. Defaults belong to the library."""
    source = click.get_current_context().get_parameter_source
    return cast(Keywords, {name: value for name, value in options.items() if source(name) != ParameterSource.DEFAULT})


formula_option = click.option("--formula", metavar="F", help='The model for a table, such as "y1 + y2 ~ x + C(g)".')
interval_option = click.option("--interval", type=click.Choice(INTERVALS), help="The kind of confidence interval.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
out_option = click.option("--out", metavar="FILE", help="Save the result as JSON.")


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1, allow_nan=False))


def load_fit(path: str) -> mcqr_dist.Fit:
    fit = mcqr_dist.load(path)
    if not fit.converged:
        click.echo(printable(f"Warning: {path} did not converge, so do not rely on it."), err=True)
    return fit


def finish(
    result: mcqr_dist.Fit | mcqr_dist.GroupFits | mcqr_dist.Comparison, as_json: bool, verbose: bool = False
) -> None:
    if as_json:
        click.echo(result.to_json().rstrip() if isinstance(result, Mapping) else json_text(result.to_dict()))
    elif isinstance(result, mcqr_dist.Fit):
        click.echo(result.summary(verbose=verbose))
    else:
        click.echo(result.summary())
    if not result.converged:
        raise SystemExit(NOT_CONVERGED)


def show_warnings_plainly() -> None:
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {printable(message)}", err=True)
