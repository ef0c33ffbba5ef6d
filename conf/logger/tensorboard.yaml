defaults: [wandb, _self_]

name: tensorboard  # event files in the run folder
