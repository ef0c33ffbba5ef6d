# @package _global_
# Does tensor parallelism change the training of an agent? Episodes with a tool, on one rank and two.
defaults:
  - override /environment: lookup
  - override /dataset: lookup

train:
  steps: 8
eval:
  every: 4

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.tp_size: 1,2
