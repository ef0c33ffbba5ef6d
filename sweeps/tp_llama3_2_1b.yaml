# @package _global_
defaults:
  - base
  - override /model: llama3_2_1b
  - override /backend: vllm
  - override /dataset: gsm8k
