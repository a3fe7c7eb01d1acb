"""Options and endings that several commands share."""

import json
import warnings
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click
from click.core import ParameterSource

import mcqr_dist
from mcqr_dist.files import json_text
from mcqr_dist.options import INTERVALS
from mcqr_dist.text import printable

NOT_CONVERGED = 3

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def options_of(declared: type, *only: str) -> Decorator:
    """A click option for each documented field of an options dataclass, or for those named."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed([option for option in fields(declared) if option.metadata]):
            if only and option.name not in only:
                continue
            flag, details = option.name.replace("_", "-"), dict(option.metadata)
            if choices := details.pop("choices", None):
                details["type"] = click.Choice(choices)
            if isinstance(option.default, bool):
                flag, details["is_flag"] = f"{flag}/--no-{flag}" if option.default else flag, True
            command = click.option(f"--{flag}", default=option.default, show_default=bool(option.default), **details)(
                command
            )
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user typed. Defaults belong to the library."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source(name) != ParameterSource.DEFAULT}


formula_option = click.option("--formula", metavar="F", help='The model for a table, such as "y1 + y2 ~ x + C(g)".')
interval_option = click.option("--interval", type=click.Choice(INTERVALS), help="The kind of confidence interval.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
out_option = click.option("--out", metavar="FILE", help="Save the result as JSON.")


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1, allow_nan=False))


def finish(result: "mcqr_dist.Fit | mcqr_dist.Comparison", as_json: bool) -> None:
    click.echo(json_text(result.to_dict()) if as_json else result.summary())
    if not result.converged:
        raise SystemExit(NOT_CONVERGED)


def show_warnings_plainly() -> None:
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {printable(message)}", err=True)
