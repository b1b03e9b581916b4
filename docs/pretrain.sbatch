#!/bin/bash
#SBATCH --job-name=mae
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Submit it from a checkout: DATA=/path/to/imagenet sbatch docs/pretrain.sbatch
# Ten minutes before the limit, USR1 reaches this shell alone. scancel then signals the ranks, but not this shell.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# A requeued job keeps its id, and so its folder. Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    .venv/bin/python main_pretrain.py --config configs/mae/imagenet_base.yaml --data_path "${DATA:?}" \
    --output_dir "output_dir/slurm-$SLURM_JOB_ID" --resume auto --ckpt_minutes 30 --keep_last 2 &
step=$!

wait "$step"  # a trapped signal ends the wait early
status=$?
if [ -n "$out_of_time" ]; then
    wait "$step"  # the ranks save and stop
    status=$?
    if [ "$status" -ne 0 ]; then  # or the run finished just in time
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
