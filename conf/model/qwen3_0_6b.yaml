defaults: [base, _self_]

name: Qwen/Qwen3-0.6B
# Its thoughts take thousands of tokens. To have them, also raise sampling.max_new_tokens.
chat_template_kwargs: {enable_thinking: false}
