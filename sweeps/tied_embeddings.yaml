# @package _global_
# Does forcing the head's tie break training, or the match between generator and trainer?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.tie_word_embeddings: true,false
      parallelism.tp_size: 1,2
