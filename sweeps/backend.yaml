# @package _global_
# Do the built-in generator and vLLM train alike? They draw different samples.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      backend: torch,vllm
