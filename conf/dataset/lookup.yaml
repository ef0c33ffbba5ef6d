# @package _global_
defaults:
  - file@dataset
  - _self_

dataset:
  generate: lookup  # "Which shelf is the blue lamp on?", which needs environment=lookup
  reward: ${unless_own_rows:number,auto}
  eval_size: ${unless_own_rows:128,null}

sampling:
  max_new_tokens: ${unless_own_rows:80,256}
