# @package _global_
defaults:
  - file@dataset
  - _self_

# unless_own_rows gives its second value where a path or a mix takes the task's place.
dataset:
  generate: arithmetic  # "What is 7 + 12?": 800 sums and differences of 1 to 20
  reward: ${unless_own_rows:number,auto}
  eval_size: ${unless_own_rows:256,null}

sampling:
  max_new_tokens: ${unless_own_rows:16,256}
