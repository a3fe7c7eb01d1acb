#!/usr/bin/env bash
# A bootstrap as a job array, with no scheduler and no open port. Each task draws its own range of replicates.
# With mcqr-dist on your PATH:  sbatch bootstrap.sbatch DATA FIT.json REPLICATES_PER_TASK
# When all have finished:       mcqr-dist merge boot-*.json --out boot.json
#SBATCH --job-name=mcqr-bootstrap
#SBATCH --array=0-9
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=01:00:00
set -euo pipefail
data=$1 fit=$2 replicates=$3

mcqr-dist bootstrap "$data" --from "$fit" --kind refit --replicates "$replicates" \
    --first-replicate $((SLURM_ARRAY_TASK_ID * replicates)) --out "boot-$SLURM_ARRAY_TASK_ID.json"
