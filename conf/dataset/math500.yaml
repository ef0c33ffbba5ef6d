# GRPO: competition problems with LaTeX answers. Its one split is called test.
defaults: [file, _self_]

path: HuggingFaceH4/MATH-500
split: test
reward: math
template: "{prompt}\nPut the final answer in \\boxed{}."
