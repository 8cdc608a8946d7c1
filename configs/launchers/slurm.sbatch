#!/bin/bash
# Runs regraft on one Slurm node, and queues the job again if the time limit interrupts it. See docs/machines.md.
#   sbatch configs/launchers/slurm.sbatch CONFIG [--set KEY=VALUE]...
# Submit it from a shell that has regraft's environment activated and any secrets exported: the job inherits both.
# The config's output_dir must be on storage that every node sees. This file has not yet run on a cluster.
#SBATCH --job-name=regraft
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=08:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

config=${1:?usage: sbatch slurm.sbatch CONFIG [--set KEY=VALUE]...}
shift

# Prefect keeps an SQLite database here, which should not be on a network file system. Resuming does not need it.
export PREFECT_HOME=${PREFECT_HOME:-${TMPDIR:-/tmp}/regraft-prefect-$SLURM_JOB_ID}

# In the background, because bash runs no trap while it waits for a command in the foreground.
regraft run "$config" "$@" &
pid=$!

# Slurm sends USR1 to this script 900 s before the time limit. SIGTERM makes regraft save, back up and exit with 3.
out_of_time=false
trap 'out_of_time=true; kill -TERM "$pid"' USR1
# When Slurm ends the job, it sends SIGTERM to regraft too. Passing on a second one would interrupt the backup.
trap : TERM

# A signal ends `wait` early, so it is repeated until regraft has exited.
while kill -0 "$pid" 2>/dev/null; do
    wait "$pid"
done
wait "$pid"
status=$?

if [ "$status" -eq 3 ] && $out_of_time; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
