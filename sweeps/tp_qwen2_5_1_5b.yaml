# @package _global_
defaults:
  - base
  - override /model: qwen2_5_1_5b
  - override /backend: vllm
  - override /dataset: gsm8k
