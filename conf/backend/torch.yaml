name: torch  # the built-in generator, on the trainer's own weights
max_sequences: 256  # decoded together; a larger batch goes in several waves
cache_tokens: 65536  # size of a wave's key-value cache, in tokens
