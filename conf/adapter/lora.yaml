# @package _global_
adapter:
  name: lora
  rank: 16
  alpha: 32  # the update is scaled by alpha / rank, so that one rate suits every rank
  targets: all-linear  # or names such as [q_proj,v_proj], or a regular expression for whole names
  path: null  # a PEFT folder to start from, which brings its own rank, alpha and targets

train:
  lr: 1.0e-4  # suits the small default model; a 1B to 7B model wants about 1e-5
