defaults: [base, _self_]

name: Qwen/Qwen3-30B-A3B-Instruct-2507  # 128 experts, of which a token takes 8
