defaults: [single, _self_]

world_size: 2  # raise it to the number of GPUs
