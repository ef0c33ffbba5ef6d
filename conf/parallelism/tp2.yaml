defaults: [single, _self_]

tp_size: 2
