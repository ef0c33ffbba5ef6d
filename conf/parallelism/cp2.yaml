defaults: [single, _self_]

cp_size: 2
