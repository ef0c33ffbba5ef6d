# @package _global_
defaults: [lora, _self_]

adapter:
  rank: 1
