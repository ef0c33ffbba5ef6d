# @package _global_
# What does it cost in reward to sample ahead of the trainer? Add backend.colocated=false to see
# what it gains in time.
checkpoint:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      train.staleness: 0,1,4
