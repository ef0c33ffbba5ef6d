defaults: [base, _self_]

name: Qwen/Qwen3.5-0.8B  # Gated DeltaNet
chat_template_kwargs: {enable_thinking: false}
