# DPO: plain transcripts, whose common start is the prompt.
# dataset.subset chooses one of its parts, such as helpful-base.
defaults: [file, _self_]

path: Anthropic/hh-rlhf
eval_split: test
eval_size: 64
