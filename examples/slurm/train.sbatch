#!/bin/sh
# sbatch examples/slurm/train.sbatch [the script's arguments]
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=2
srun rigctl exec examples/train.py -- "$@"
