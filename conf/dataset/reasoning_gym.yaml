# GRPO: generated tasks with verifiers. It needs the extra `gym`.
defaults: [file, _self_]

generate: reasoning_gym
task: chain_sum
reward: ${unless_own_rows:verifier,auto}
eval_size: ${unless_own_rows:256,null}
template: "{prompt}\nPut your final answer between <answer> and </answer>."
