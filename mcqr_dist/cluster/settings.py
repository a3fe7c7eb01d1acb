"""How Dask is set up in every scheduler and worker that this package starts."""

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 15

# Keys in the scheduler's metadata.
JOBS = "mcqr-dist-jobs"  # what each running fit or bootstrap last said
QUEUED = "mcqr-dist-queued"  # how many workers wait in a batch queue

DASK = {
    "distributed.worker.http.routes": [],  # nothing here needs them, and TLS does not cover them
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.scheduler.worker-ttl": "2 minutes",
    "distributed.scheduler.work-stealing-interval": "100ms",  # a pass is over in seconds
    # Each lost worker counts against the tasks that it had, and jobs that reach their walltime are routine.
    "distributed.scheduler.allowed-failures": 10,
}

WORKER_ENVIRONMENT = {
    # With small thresholds glibc maps and unmaps every array, and the page faults take a quarter of the time.
    "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "1",  # Dask's shuffles need every worker to hash alike
}
