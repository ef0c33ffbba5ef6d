# CISPO: the ratio is a bounded weight, so no token loses its gradient.
defaults: [grpo, _self_]

name: cispo
surrogate: cispo
clip_low: 1.0
clip_high: 4.0
