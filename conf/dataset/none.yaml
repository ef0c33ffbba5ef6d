# For an environment or an agent that sets its own tasks.
defaults:
  - file
  - _self_

generate: blank  # rows with an empty prompt and a seed
