defaults: [single, _self_]

tp_size: 2
world_size: 4
