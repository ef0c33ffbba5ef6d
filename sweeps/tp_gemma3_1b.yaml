# @package _global_
defaults:
  - base
  - override /model: gemma3_1b
  - override /backend: vllm
  - override /dataset: gsm8k
