# @package _global_
# Which of the GRPO family learns fastest? Two updates per rollout, so that the clips matter.
algorithm:
  updates_per_rollout: 2
train:
  steps: 8
  minibatches: 1  # the same for all, though some presets make more
checkpoint:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algorithm: grpo,dr_grpo,dapo,gspo,rloo,cispo
