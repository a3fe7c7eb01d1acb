"""`up`, `status`, `scale`, `logs` and `down`."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Unpack, cast

import psutil

from mcqr_dist.cluster import records
from mcqr_dist.cluster.connecting import ask
from mcqr_dist.cluster.plan import BATCH_KINDS, ClusterOptions, Plan, require_workers
from mcqr_dist.cluster.records import HOME_VARIABLE, KEYS, LOGS, RECORD, ClusterRecord, ClusterStatus, ClusterSummary
from mcqr_dist.cluster.settings import new_keys
from mcqr_dist.errors import ClusterError, InputError, MCQRError
from mcqr_dist.files import staged
from mcqr_dist.options import WAIT_SECONDS, require_count, require_wait

_POLL_SECONDS = 0.1
_START_SECONDS = 120
_STOP_SECONDS = 20
_PROGRAMS = {"ssh": ["ssh"], "slurm": ["sbatch", "squeue", "scancel"], "pbs": ["qsub", "qselect", "qdel"]}


def up(name: str, *, wait: float = WAIT_SECONDS, **options: Unpack[ClusterOptions]) -> ClusterStatus:
    """Start a cluster that outlives this process. If it cannot start, nothing of it is left.

    Parameters
    ----------
    name : str
        What `fit(..., cluster=name)` and the other functions here will call it.
    wait : float
        Seconds to wait for the workers. Batch jobs may still be queued after that.
    kind : {"local", "ssh", "slurm", "pbs"}
        Where the workers run.
    **options
        Those of `mcqr-dist cluster up`, with underscores. `ClusterOptions` describes each.

    Returns
    -------
    ClusterStatus
        A dict, as from `status`.

    Raises
    ------
    InputError
        If an option is wrong, or a cluster of this name is already up.
    ClusterError
        If the scheduler or the workers do not start. The message quotes their logs.
    """
    folder, plan = records.folder_of(name), Plan.of(options)
    require_wait(wait)
    for program in _PROGRAMS.get(plan.kind, []):
        if shutil.which(program) is None:
            raise InputError(f"A cluster of kind {plan.kind} needs {program}, which is not on this machine's PATH.")
    if (folder / RECORD).exists():
        if not (old := records.load(name)).is_stale():
            raise InputError(f"Cluster {name} is already up on {old.host}. Use `cluster scale` or `cluster down`.")
        down(name)
    record = _start_daemon(name, plan)
    try:
        return _await_workers(_await_scheduler(record), wait)
    except BaseException:
        with suppress(MCQRError):  # the first error is the one to tell
            down(name)
        raise


def job_script(name: str, **options: Unpack[ClusterOptions]) -> str:
    """The script that `up` would submit for each job. Nothing is started or written."""
    from mcqr_dist.cluster.batch import BatchJobs

    plan = Plan.of(options)
    if plan.kind not in BATCH_KINDS:
        raise InputError(f"Only kinds {' and '.join(BATCH_KINDS)} have a job script, and this cluster is {plan.kind}.")
    address = f"tls://{plan.listen or 'SCHEDULER'}:PORT"
    return BatchJobs(ClusterRecord(name, plan, _new_token(), "", 0, address)).script()


def status(name: str) -> ClusterStatus:
    """The cluster's addresses, workers and running jobs, as plain data. docs/clusters.md lists the keys."""
    answer = cast(ClusterStatus, ask(records.load(name), "mcqr_status"))
    answer["workers"], answer["jobs"] = list(answer["workers"]), list(answer["jobs"])  # they travel as tuples
    return answer


def overview() -> list[ClusterSummary]:
    """Every recorded cluster, whether or not it answers."""
    found = []
    for name in records.names():
        entry: ClusterSummary = {"name": name, "kind": None, "host": None, "state": "damaged", "workers": None}
        with suppress(MCQRError):
            record = records.load(name)
            entry["kind"], entry["host"] = record.plan.kind, record.host
            entry["state"] = "dead" if record.is_stale() else "unreachable"
            entry["workers"], entry["state"] = len(status(name)["workers"]), "running"
        found.append(entry)
    return found


def scale(name: str, workers: int, *, wait: float = WAIT_SECONDS) -> ClusterStatus:
    """Change the number of workers, rounded up to whole jobs, and wait for them as `up` does."""
    record = records.load(name)
    require_workers(record.plan.kind, workers)
    require_wait(wait)
    ask(record, "mcqr_scale", workers=int(workers))
    return _await_workers(record, wait)


def logs(name: str, lines: int = 50) -> dict[str, str]:
    """The last lines of the scheduler's and the workers' logs, by file name. The cluster may be dead."""
    require_count("lines", lines, 1)
    return records.read_logs(records.load(name).folder, lines)


def down(name: str) -> None:
    """End the scheduler, workers and jobs that `up` started, and remove the keys and logs."""
    record = records.load(name)
    if (daemon := record.process()) is not None:
        with suppress(psutil.NoSuchProcess):
            daemon.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            while daemon.is_running() and daemon.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    daemon.kill()  # its workers end when their pipes close
                    break
                time.sleep(_POLL_SECONDS / 4)
    if record.plan.kind in BATCH_KINDS:
        from mcqr_dist.cluster.batch import BatchJobs

        BatchJobs(record).stop()  # a scheduler daemon that was killed has left its queued jobs
    shutil.rmtree(record.folder)


def _new_token() -> str:
    return f"mcqr-{secrets.token_hex(5)}"  # PBS may allow a job's name only 15 characters


def _start_daemon(name: str, plan: Plan) -> ClusterRecord:
    token, home = _new_token(), records.home()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The folder appears whole, so of two commands that race for one name only one succeeds.
    daemon = None
    try:
        with staged(home / name, replace=False) as draft:
            draft.mkdir(mode=0o700)
            (draft / LOGS).mkdir()
            (draft / KEYS).touch(mode=0o600)
            (draft / KEYS).write_text(new_keys())
            with (draft / LOGS / "scheduler.log").open("ab") as log:
                daemon = subprocess.Popen(
                    [sys.executable, "-P", "-m", "mcqr_dist.cluster.daemon", name, token],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=home,
                    env=os.environ | {HOME_VARIABLE: str(home)},
                    start_new_session=True,
                )
            record = ClusterRecord(name, plan, token, socket.gethostname(), daemon.pid)
            record.save(draft)
    finally:
        if daemon is not None:
            threading.Thread(target=daemon.communicate, daemon=True).start()  # lets it go ahead, and reaps it
    return record


def _await_scheduler(record: ClusterRecord) -> ClusterRecord:
    deadline = time.monotonic() + _START_SECONDS
    while record.address is None:
        time.sleep(_POLL_SECONDS)
        if record.is_stale() or time.monotonic() > deadline:
            raise _failure(record, "its scheduler did not start")
        record = records.load(record.name)
    return record


def _await_workers(record: ClusterRecord, wait: float) -> ClusterStatus:
    deadline = time.monotonic() + wait
    while True:
        now = status(record.name)
        if (launched := now["launched"]) is not None:
            if now["problem"]:
                raise ClusterError(f"Cluster {record.name}: {now['problem']}")
            if launched < now["wanted"]:
                raise _failure(record, "some workers ended as they started")
            connected = len(now["workers"])
            if connected == launched or wait == 0:
                return now
            if time.monotonic() > deadline:
                if record.plan.kind in BATCH_KINDS:
                    return now
                raise _failure(record, f"it has {connected} workers after {wait:g} s, not {launched}")
        time.sleep(_POLL_SECONDS)


def _failure(record: ClusterRecord, what: str) -> ClusterError:
    tails = records.read_logs(record.folder, 20)
    notable = {name: [line for line in text.splitlines() if " - INFO - " not in line] for name, text in tails.items()}
    quoted = [f"  {name}: {line}" for name, lines in notable.items() for line in lines[-4:]]
    return ClusterError("\n".join([f"Cluster {record.name}: {what}.", *quoted[:24]]))
