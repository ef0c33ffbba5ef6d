defaults: [base, _self_]

name: Qwen/Qwen3-0.6B
