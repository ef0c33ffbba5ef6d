# @package _global_
# How much mismatch does 16-bit arithmetic bring, on one side and on both?
defaults:
  - override /backend: vllm

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.dtype: float32,bfloat16
      backend.dtype: float32,bfloat16
