#!/usr/bin/env bash
# A fit whose driver and scheduler run in this job, with workers in jobs of their own.
# With mcqr-dist on your PATH:  sbatch fit.sbatch DATA OUT.json WORKERS [model options]
# If this job runs out of time, submit it again: the fit resumes from its last pass.
#SBATCH --job-name=mcqr-fit
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=02:00:00
set -euo pipefail
data=$1 out=$2 workers=$3
name=fit-$SLURM_JOB_ID

trap 'mcqr-dist cluster down "$name"' EXIT
mcqr-dist cluster up "$name" --kind slurm --workers "$workers" --memory 4GiB --walltime 02:00:00
mcqr-dist fit "$data" --cluster "$name" --wait 3600 --out "$out" "${@:4}"
