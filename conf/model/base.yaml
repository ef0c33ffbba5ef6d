name: ???  # a hub id or a local folder
dtype: auto  # of the arithmetic (weights stay float32): float32, bfloat16, or auto (bfloat16 on CUDA, if numerics=fast)
tie_word_embeddings: null  # null follows the checkpoint; true or false forces it
trust_remote_code: false  # true runs Python files that come with the model
