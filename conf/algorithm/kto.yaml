# @package _global_
algorithm:
  name: kto
  loss: kto  # or apo_zero_unpaired, whose baseline is 0 and needs no second pass
  beta: 0.1
  desirable_weight: 1.0  # of a good reply; raise the weight of the rarer kind
  undesirable_weight: 1.0
  label_key: null  # the column that says good or bad; null finds label and kto_tag
  reference: null  # any causal LM, with any tokenizer; null is the policy's starting weights

train:
  batch_size: 16  # The baseline is estimated from each batch.
