# @package _global_
# Does tensor parallelism change training on pictures? The same run on one rank and on two.
defaults:
  - override /model: smolvlm_256m
  - override /dataset: shapes

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.tp_size: 1,2
