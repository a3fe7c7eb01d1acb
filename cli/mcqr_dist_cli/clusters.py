"""The `cluster` commands."""

import click


@click.group()
def cluster() -> None:
    """Launch, watch and stop named clusters."""
