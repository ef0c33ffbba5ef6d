# @package _global_
defaults:
  - file@dataset
  - _self_

dataset:
  generate: lookup  # "Which shelf is the blue lamp on?", which needs environment=lookup
  eval_size: 128

sampling:
  max_new_tokens: 80
