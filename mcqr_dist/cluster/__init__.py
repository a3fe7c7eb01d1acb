"""Launching, watching and stopping named clusters. docs/clusters.md is the manual."""

from mcqr_dist.cluster.connecting import connect
from mcqr_dist.cluster.control import down, job_script, logs, overview, scale, status, up

__all__ = ["connect", "down", "job_script", "logs", "overview", "scale", "status", "up"]
