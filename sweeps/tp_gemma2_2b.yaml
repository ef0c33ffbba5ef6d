# @package _global_
defaults:
  - base
  - override /model: gemma2_2b
  - override /backend: vllm
  - override /dataset: gsm8k
