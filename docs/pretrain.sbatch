#!/bin/bash
#SBATCH --job-name=mae
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=10
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Submit it from a checkout: DATA=/path/to/imagenet sbatch docs/pretrain.sbatch
# A requeued job keeps its id, and so its folder.
srun .venv/bin/python main_pretrain.py --config configs/mae/imagenet_base.yaml --data_path "$DATA" \
    --output_dir "output_dir/slurm-$SLURM_JOB_ID" --resume auto --ckpt_minutes 30 --keep_last 2 &
step=$!

# Ten minutes before the limit: the ranks save and stop on SIGTERM, and the job goes back into the queue.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait "$step"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$step"
