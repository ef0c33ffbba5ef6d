# SFT: an instruction, an optional input and an output.
defaults: [file, _self_]

path: tatsu-lab/alpaca
template: "{instruction}\n\n{input}"
answer_key: output
