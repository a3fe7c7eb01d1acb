"""Launching, watching and stopping named clusters. docs/clusters.md is the manual."""

from mcqr_dist.cluster.connecting import connect
from mcqr_dist.cluster.control import down, job_script, logs, overview, scale, status, up
from mcqr_dist.cluster.plan import ClusterOptions
from mcqr_dist.cluster.records import ClusterStatus

__all__ = [
    "ClusterOptions",
    "ClusterStatus",
    "connect",
    "down",
    "job_script",
    "logs",
    "overview",
    "scale",
    "status",
    "up",
]
