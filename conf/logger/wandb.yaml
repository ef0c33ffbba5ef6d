name: wandb
mode: null  # offline, online or disabled; null is WANDB_MODE, or else offline
project: null  # null is WANDB_PROJECT, or else rlexp
entity: null  # null is WANDB_ENTITY, or else your default entity
samples_per_step: 32  # completions saved per step; null saves all
