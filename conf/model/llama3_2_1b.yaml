defaults: [base, _self_]

name: meta-llama/Llama-3.2-1B
