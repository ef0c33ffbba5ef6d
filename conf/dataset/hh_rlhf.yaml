# DPO: plain transcripts, whose common start is the prompt.
defaults: [file, _self_]

path: Anthropic/hh-rlhf
eval_split: test
eval_size: 64
