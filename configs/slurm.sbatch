#!/bin/bash
# Trains on several nodes, and continues by itself after a time limit or a preemption.
# Submit it from the repository, with the environment active and --output_dir on a file system that all nodes share:
#   sbatch configs/slurm.sbatch train_lisa.py --config configs/lisa_llama2_70b.yaml --output_dir outputs/llama2_70b
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the limit, this shell gets USR1. That must be enough for a step and a checkpoint.
#SBATCH --signal=B:USR1@600

set -u
# torchrun passes SIGTERM on to its ranks, and would kill them 30 seconds later, in the middle of a large save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

out_of_time=false
# Through scancel, because srun answers a SIGTERM of its own by killing its tasks.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM  # at a preemption, stay until the ranks have saved; SLURM requeues the job itself

# In the background, because a shell runs no trap while it waits for a foreground command.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node=gpu \
    --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    "$@" --resume_from_checkpoint auto &
launcher=$!
wait "$launcher"
status=$?
while kill -0 "$launcher" 2>/dev/null; do  # a signal ends a wait early
    wait "$launcher"
    status=$?
done

if $out_of_time && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
