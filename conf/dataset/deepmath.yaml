# GRPO: conversational maths prompts.
defaults: [file, _self_]

path: trl-lib/DeepMath-103K
eval_split: test
eval_size: 64
reward: math
template: "{prompt}\nPut the final answer in \\boxed{}."
