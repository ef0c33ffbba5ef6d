defaults: [single, _self_]

pp_size: 2
