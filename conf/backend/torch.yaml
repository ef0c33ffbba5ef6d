name: torch  # the built-in generator
colocated: true  # false gives the generator devices of its own
tp_size: null  # the generator's; null is the trainer's, or the nearest that works
replicas: null  # null fills the trainer's devices if colocated, and is 1 if not
max_sequences: 256  # decoded together; the others join as these end
cache_tokens: null  # size of the key-value cache; null follows a GPU's free memory, and is 65536 on a CPU or with cuda_graphs
cuda_graphs: false  # on CUDA, the built-in generator replays each decoding step as a graph
bucket_mb: 256  # weights reach a generator's own workers in pieces of this size
offload_optimizer: false  # on CUDA, moves the optimizer's state to the host while a colocated generator runs
on_mismatch: auto  # warn or stop, when token_mult_prob_error passes its threshold; auto stops where rounding cannot explain it
