# Dr. GRPO: no division by a group's deviation or a completion's length.
defaults: [grpo, _self_]

name: dr_grpo
scale_advantages: false
average: max_tokens
