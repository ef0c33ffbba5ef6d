defaults: [base, _self_]

name: google/gemma-2-2b-it
