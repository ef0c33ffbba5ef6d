# @package _global_
defaults:
  - file@dataset
  - _self_

dataset:
  generate: arithmetic  # "What is 7 + 12?": 800 sums and differences of 1 to 20
  eval_size: 256

sampling:
  max_new_tokens: 16
