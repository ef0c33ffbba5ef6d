# @package _global_
defaults:
  - file@dataset
  - _self_

dataset:
  generate: shapes  # "How many red shapes are there?", with a picture; it needs a model that sees
  reward: ${unless_own_rows:number,auto}
  eval_size: ${unless_own_rows:64,null}

sampling:
  max_new_tokens: ${unless_own_rows:12,256}
