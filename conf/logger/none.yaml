defaults: [wandb, _self_]

name: none  # the run folder alone
