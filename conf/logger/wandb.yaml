name: wandb
mode: offline  # online sends to your wandb account
project: rlexp
entity: null  # null is your default entity
samples_per_step: 32  # completions saved per step; null saves all
