# DAPO: clip-higher, dynamic sampling and overlong shaping.
defaults: [grpo, _self_]

name: dapo
clip_high: 0.28
max_rollouts: 3
overlong_buffer: 0.2
