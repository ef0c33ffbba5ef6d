# @package _global_
# Does it matter whether the generator has workers of its own? Add backend=vllm for vLLM.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend.colocated: true,false
