# @package _global_
# Which rank of LoRA learns as well as training every weight? Each preset has its own rate.
checkpoint:
  every: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      adapter: none,lora_r1,lora,lora_r64
