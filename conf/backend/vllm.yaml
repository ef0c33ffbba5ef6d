defaults: [torch, _self_]

name: vllm
dtype: null  # float32 or bfloat16; null follows model.dtype
memory_fraction: null  # of each GPU, and cache_tokens is not read there; null is 0.35 colocated, else 0.85
merge_adapter: null  # true adds a LoRA adapter into the weights, false keeps it apart; null merges in float32 only
engine_args: null  # more arguments for vllm.LLM, such as {enforce_eager: true}
