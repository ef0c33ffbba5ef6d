defaults: [base, _self_]

name: google/gemma-4-E2B-it  # keys that layers share
