# @package _global_
# Does expert parallelism change the training? LoRA on the experts of a real model, at ep 1 and 2.
defaults:
  - override /model: granite_moe_1b
  - override /adapter: lora

adapter:
  targets: [experts]
dataset:
  template: "{prompt} Answer with the number only."  # Untrained, it mostly repeats the sum.
  reward: exact
  eval_size: 64
sampling:
  max_new_tokens: 4
train:
  steps: 6
  lr: 4.0e-5
checkpoint:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.ep_size: 1,2
