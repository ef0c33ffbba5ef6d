name: dpo
loss: sigmoid  # sigmoid or ipo
beta: 0.1
label_smoothing: 0.0  # the share of preferences taken to be flipped; sigmoid only
sft_coef: 0.0  # weight of the chosen responses' mean token loss
length_average: false  # divide each log-ratio by the response's length in the policy's tokens
reference: null  # any causal LM, with any tokenizer; null is the policy's starting weights
