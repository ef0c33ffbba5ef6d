# GSPO: one ratio for each completion, which moves far less than a token's.
defaults: [grpo, _self_]

name: gspo
ratio: sequence_mean
average: sequence
clip_low: 3.0e-4
clip_high: 4.0e-4
