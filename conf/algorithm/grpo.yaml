name: grpo
group_size: 8  # completions per prompt
max_rollouts: 1  # above 1, dynamic sampling: up to this many batches, to replace groups of equal rewards
overlong_buffer: 0.0  # the last share of max_new_tokens, over which a length penalty rises
overlong_penalty: 1.0  # that penalty at the limit
mask_truncated: false  # leave completions that reached the limit out of the loss
baseline: mean  # of the group, or leave_one_out for the mean of the others
scale_advantages: true  # divide by the group's standard deviation
updates_per_rollout: 1  # passes over each step's mini-batches; the clips act from the second update on
surrogate: clip  # clip is PPO's; cispo clips the weight and keeps every token's gradient
ratio: token  # or a completion's: sequence_mean (geometric) or sequence_product
clip_low: 0.2  # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.2
dual_clip: null  # bounds the ratio where the advantage is negative, such as 3
average: token  # over the step's tokens; sequence weighs completions alike; max_tokens is a constant
entropy_coef: 0.0  # weight of the entropy bonus
kl_coef: 0.0  # weight of the k3 KL penalty; above 0 a frozen reference model is loaded
reference: null  # a model with the policy's tokenizer; null is the policy's starting weights
correction: auto  # importance weights for the generator's lag and mismatch: none, truncate or mask; auto truncates in bfloat16 and under train.staleness
correction_level: token  # a weight for each token, or one for each sequence
correction_min: 0.0  # weights outside [correction_min, correction_max] are truncated or masked
correction_max: 2.0
custom_advantages: null  # FILE.py:FUNCTION, called as f(rewards=[...]) for each group
custom_loss: null  # FILE.py:FUNCTION, f(logprobs=, old_logprobs=, advantages=), in place of the surrogate
