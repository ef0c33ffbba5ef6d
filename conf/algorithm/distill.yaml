# @package _global_
# On-policy distillation: the student samples, and the teacher scores every token.
defaults:
  - grpo@algorithm
  - _self_

algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct  # a hub id or a folder, with the student's tokenizer
  reward_coef: 1.0  # weight of a reward's advantage beside the teacher's; 0 only logs the reward

dataset:
  reward: null  # none is needed; name one to add it

eval:
  temperature: ${sampling.temperature}  # the held-out KL is that of the policy as it is sampled
