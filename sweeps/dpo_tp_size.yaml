# @package _global_
# Does tensor parallelism change DPO? Each job scores the reference under its own layout.
defaults:
  - override /algorithm: dpo

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.tp_size: 1,2
