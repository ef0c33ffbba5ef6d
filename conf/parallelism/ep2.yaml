defaults: [single, _self_]

ep_size: 2
