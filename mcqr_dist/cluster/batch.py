"""Workers in SLURM or PBS jobs. dask-jobqueue writes the script, and the jobs' name is all that is remembered."""

import getpass
import shlex
import signal
import time
from contextlib import suppress

from mcqr_dist.cluster.launching import SUPERVISOR, Census, output_of
from mcqr_dist.cluster.records import KEYS, LOGS, ClusterRecord
from mcqr_dist.errors import ClusterError

_interrupt = signal.getsignal(signal.SIGINT)
from dask_jobqueue.pbs import PBSJob  # noqa: E402
from dask_jobqueue.slurm import SLURMJob  # noqa: E402

signal.signal(signal.SIGINT, _interrupt)  # that import makes Ctrl-C exit the caller's process with status 0

_JOBS: dict[str, type[SLURMJob] | type[PBSJob]] = {"slurm": SLURMJob, "pbs": PBSJob}
_STOP_SECONDS = 10


class BatchJobs:
    census_seconds = 5.0  # the queue's controller is shared with everyone

    def __init__(self, record: ClusterRecord) -> None:
        self.record, self.plan = record, record.plan
        self.job_type = _JOBS[self.plan.kind]

    def script(self) -> str:
        plan, keys = self.plan, self.record.folder / KEYS
        # dask-jobqueue joins the command's words with spaces, so they are quoted here.
        job = self.job_type(
            scheduler=shlex.quote(str(self.record.address)),
            name=self.record.name,
            job_name=self.record.token,
            queue=plan.queue,
            account=plan.account,
            walltime=plan.walltime,
            cores=plan.cores,
            processes=plan.cores,
            memory=plan.memory or f"{2 * plan.cores}GiB",
            python=f"exec {shlex.quote(plan.python)} -P",
            interface="",
            worker_command=SUPERVISOR,
            worker_extra_args=["--workers", plan.cores, "--keys", shlex.quote(str(keys))],
        )
        return str(job.job_script())

    def scale(self, workers: int) -> None:
        wanted, jobs = -(-workers // self.plan.cores), self._jobs()
        self._cancel(sorted(jobs, key=jobs.__getitem__)[wanted:])  # queued jobs go first
        # A site's jobqueue.yaml can change the script's own name for the job, but not the command line's.
        submit = [self.job_type.submit_command, "-J" if self.plan.kind == "slurm" else "-N", self.record.token]
        for _ in range(wanted - len(jobs)):
            # Both systems write a job's output to the folder that it was submitted from.
            output_of(submit, self.script(), self.record.folder / LOGS)

    def census(self) -> Census:
        jobs = self._jobs()
        return Census(self.plan.cores * len(jobs), self.plan.cores * sum(jobs.values()))

    def stop(self) -> None:
        self.scale(0)
        deadline = time.monotonic() + _STOP_SECONDS
        while self._jobs(ending=True) and time.monotonic() < deadline:
            time.sleep(0.5)
        if left := self._jobs():
            raise ClusterError(f"Jobs {', '.join(left)} could not be cancelled. Try again.")

    def _jobs(self, ending: bool = False) -> dict[str, bool]:
        """The ids of this cluster's live jobs, and whether each is still queued."""
        name, user = self.record.token, getpass.getuser()
        if self.plan.kind == "pbs":
            select = ["qselect", "-u", user, "-N", name, "-s"]
            queued = output_of([*select, "QHW"]).split()
            started = output_of([*select, "RST" + "E" * ending]).split()
            return dict.fromkeys(queued, True) | dict.fromkeys(started, False)
        states = "--states=PENDING,CONFIGURING,RUNNING,SUSPENDED" + ",COMPLETING" * ending
        ours = ["--all", f"--user={user}", f"--name={name}"]  # --all includes hidden partitions
        lines = output_of(["squeue", "--noheader", *ours, states, "--format=%i %T"])
        return {job: state != "RUNNING" for job, state in map(str.split, lines.splitlines())}

    def _cancel(self, jobs: list[str]) -> None:
        if jobs:
            with suppress(ClusterError):  # a job may end by itself first; the next count shows any that is left
                output_of([self.job_type.cancel_command, *jobs])
