# @package _global_
# With exact numerics, tp_size changes no bit of a run.
numerics: exact
train:
  steps: 10
dataset:
  eval_size: 64

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.tp_size: 1,2,3
