defaults: [base, _self_]

name: google/gemma-3-1b-it
