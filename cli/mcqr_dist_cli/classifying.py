"""The `classify` commands."""

import click


@click.group()
def classify() -> None:
    """Fit and use the minimax risk classifier."""
