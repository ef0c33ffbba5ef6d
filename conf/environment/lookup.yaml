# @package _global_
# A task that cannot be solved without its tool.
defaults:
  - none@environment
  - override /dataset: lookup
  - _self_

environment:
  name: lookup
  tools: [rlexp.datasets.tasks.lookup:lookup]
  max_turns: 3
