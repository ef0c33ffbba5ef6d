name: grpo
group_size: 8  # completions per prompt
scale_advantages: true  # divide by the group's standard deviation
updates_per_rollout: 1  # optimizer steps on each batch; the clips act from the second on
clip_low: 0.2  # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.2
kl_coef: 0.0  # weight of the k3 KL penalty; above 0 a frozen reference model is loaded
correction: none  # importance weights for the generator's mismatch: none, truncate or mask
correction_level: token  # a weight for each token, or one for each sequence
correction_min: 0.0  # weights outside [correction_min, correction_max] are truncated or masked
correction_max: 2.0
reference: null  # a model with the policy's tokenizer; null is the policy's starting weights
