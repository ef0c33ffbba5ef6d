# RLOO: a completion is one action, and the others in its group are its baseline.
defaults: [grpo, _self_]

name: rloo
baseline: leave_one_out
scale_advantages: false
ratio: sequence_product
average: sequence
