# @package _global_
# What the sweeps named tp_MODEL share: NeMo RL's comparison of tp 1 and 2, on 8 GPUs.
cluster:
  device: cuda
parallelism:
  world_size: 8
algorithm:
  group_size: 16
  kl_coef: 0.01
sampling:
  temperature: 1.0
  max_new_tokens: 1536
train:
  steps: 100
  batch_size: 32
  lr: 1.0e-6
  max_length: 2048
  micro_batch_tokens: 4096
  activation_checkpointing: true
eval:
  every: 10
dataset:
  eval_size: 512

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism.tp_size: 1,2
