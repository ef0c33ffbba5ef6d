# @package _global_
# Does any kind of parallelism change the training? One rank, then two ranks in each way.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      parallelism: single,fsdp,cp2,pp2,tp2
