name: ???  # a hub id or a local folder
revision: null  # a branch, tag or commit of a hub model
tokenizer: null  # a folder with another tokenizer; null is the adapter's own, or else the model's
chat_template: null  # a Jinja file, in place of the tokenizer's template
chat_template_kwargs: null  # defaults for dataset.chat_template_kwargs
dtype: auto  # of the arithmetic (weights stay float32): float32, bfloat16, or auto (bfloat16 on CUDA, if numerics=fast)
quantize: null  # nf4 holds frozen weights in 4 bits: an adapter's base, a reference or a teacher
tie_word_embeddings: null  # null follows the checkpoint; true or false forces it
freeze_vision: true  # false trains the vision tower too, where the run has pictures
processor_kwargs: null  # for the processor of pictures, such as {do_image_splitting: false}
trust_remote_code: false  # true runs Python files that come with the model
