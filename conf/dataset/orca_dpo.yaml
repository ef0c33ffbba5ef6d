# DPO: a system message, a question and two answers.
defaults: [file, _self_]

path: Intel/orca_dpo_pairs
