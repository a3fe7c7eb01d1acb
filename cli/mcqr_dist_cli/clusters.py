"""The `cluster` commands."""

import json
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Unpack
from urllib.parse import urlsplit

import click

import mcqr_dist
from mcqr_dist.cluster.plan import ClusterOptions
from mcqr_dist.cluster.records import ClusterStatus, JobStatus, WorkerStatus
from mcqr_dist.options import WAIT_SECONDS
from mcqr_dist.progress import Progress
from mcqr_dist.text import aligned, printable
from mcqr_dist_cli.shared import echo_json, json_option, options_of

_WATCH_SECONDS = 1.0

wait_option = click.option("--wait", default=WAIT_SECONDS, show_default=True, help="Seconds to wait for the workers.")


@click.group()
def cluster() -> None:
    """Launch, watch and stop named clusters."""


@cluster.command()
@click.argument("name")
@options_of(ClusterOptions)
@wait_option
@click.option("--dry-run", is_flag=True, help="Print the job script and start nothing.")
@json_option
def up(name: str, wait: float, dry_run: bool, as_json: bool, **options: Unpack[ClusterOptions]) -> None:
    """Start a cluster that runs until `cluster down`. Use it with --cluster NAME."""
    if dry_run:
        click.echo(mcqr_dist.cluster.job_script(name, **options), nl=False)
    else:
        _show(mcqr_dist.cluster.up(name, wait=wait, **options), as_json)


@cluster.command("list")
@json_option
def list_clusters(as_json: bool) -> None:
    """List your clusters, and whether each still runs."""
    found = mcqr_dist.cluster.overview()
    if as_json:
        echo_json(found)
    elif found:
        rows = [["-" if value is None else str(value) for value in entry.values()] for entry in found]
        click.echo(aligned([list(found[0]), *rows], 4))
    else:
        click.echo("No clusters. Start one with `mcqr-dist cluster up NAME`.")


@cluster.command()
@click.argument("name")
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C. With --json, print a line each time.")
@json_option
def status(name: str, watch: bool, as_json: bool) -> None:
    """Show the workers, the running fits and bootstraps, and the dashboard's address."""
    if not watch:
        _show(mcqr_dist.cluster.status(name), as_json)
        return
    with suppress(KeyboardInterrupt):
        while True:
            now = mcqr_dist.cluster.status(name)
            if sys.stdout.isatty() and not as_json:
                click.clear()
            click.echo(json.dumps(now) if as_json else _described(now) + "\n")
            time.sleep(_WATCH_SECONDS)


@cluster.command()
@click.argument("name")
@click.argument("count", metavar="[N]", type=int, required=False)
@click.option("--workers", type=int, metavar="N", help="Another way to give N.")
@wait_option
@json_option
def scale(name: str, count: int | None, workers: int | None, wait: float, as_json: bool) -> None:
    """Change the number of workers to N. Running work carries on."""
    counts = [value for value in (count, workers) if value is not None]
    if len(counts) != 1:
        raise click.UsageError("Give the number of workers once, as in `cluster scale NAME 4`.")
    _show(mcqr_dist.cluster.scale(name, counts[0], wait=wait), as_json)


@cluster.command()
@click.argument("name")
@click.option("--lines", default=50, show_default=True, help="Lines from the end of each log.")
def logs(name: str, lines: int) -> None:
    """Print the scheduler's and the workers' logs."""
    for source, text in mcqr_dist.cluster.logs(name, lines).items():
        click.echo("\n".join(map(printable, [f"==> {source} <==", *text.splitlines(), ""])))


@cluster.command()
@click.argument("name")
def down(name: str) -> None:
    """End everything that `cluster up` started, and remove its keys and logs."""
    mcqr_dist.cluster.down(name)
    click.echo(f"Cluster {name} is down.")


def _show(now: ClusterStatus, as_json: bool) -> None:
    if as_json:
        echo_json(now)
    else:
        click.echo(_described(now))


def _described(now: ClusterStatus) -> str:
    scheduler, port = now["scheduler"], urlsplit(now["dashboard"]).port
    count = f"{len(now['workers'])} of {max(now['wanted'], now['launched'] or 0)}"
    if now["queued"]:
        count += f", {now['queued']} queued"
    if now["launched"] is not None and now["launched"] < now["wanted"]:
        count += f", {now['wanted'] - now['launched']} ended (replaced when there is work)"
    facts = [
        ("cluster", f"{now['name']} ({now['kind']})"),
        ("scheduler", f"{scheduler['address']} on {scheduler['host']}, pid {scheduler['pid']}"),
        ("dashboard", now["dashboard"]),
        ("tunnel", f"ssh -N -L {port}:127.0.0.1:{port} {scheduler['host']}"),
        ("workers", count),
        ("tasks", f"{now['tasks']:,}"),
        *([("problem", now["problem"])] if now["problem"] else []),
    ]
    tables = [aligned(facts, 2)]
    if now["jobs"]:  # above the workers, who may be more than a screen holds
        tables.append(aligned([("job", "elapsed", "progress"), *map(_job_row, now["jobs"])], 3))
    if now["workers"]:
        head = ("worker", "state", "pid", "CPU", "memory", "tasks", "results")
        tables.append(aligned([head, *map(_worker_row, now["workers"])], 2))
    return "\n\n".join(tables)


def _job_row(job: JobStatus) -> tuple[str, ...]:
    elapsed = timedelta(seconds=max(0, round(time.time() - job["started"])))
    return job["name"], str(elapsed), str(Progress._make(map(job.get, Progress._fields)))


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    memory = f"{worker['memory'] / 1e9:.2f} of {worker['memory_limit'] / 1e9:.1f} GB"
    cpu = f"{worker['cpu_percent']:.0f}%"
    cells = worker["address"], worker["state"], worker["pid"], cpu, memory, worker["tasks"], worker["results"]
    return tuple(map(str, cells))
