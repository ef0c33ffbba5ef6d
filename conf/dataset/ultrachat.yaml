# SFT: conversations of several turns.
defaults: [file, _self_]

path: HuggingFaceH4/ultrachat_200k
split: train_sft
eval_split: test_sft
eval_size: 64
