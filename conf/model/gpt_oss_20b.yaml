defaults: [base, _self_]

name: openai/gpt-oss-20b  # experts in MXFP4, and attention sinks
chat_template_kwargs: {reasoning_effort: low}
