# GRPO or SFT: school maths problems with worked solutions.
defaults: [file, _self_]

path: openai/gsm8k
subset: main
eval_split: test
eval_size: 64
reward: number
template: "{prompt}\nThink step by step, and end with the final number."
