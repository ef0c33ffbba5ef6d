defaults: [base, _self_]

name: LiquidAI/LFM2-350M  # short convolutions
