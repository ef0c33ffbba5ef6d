# @package _global_
# Does tensor parallelism change the training? The same run on one rank and on two.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.tp_size: 1,2
