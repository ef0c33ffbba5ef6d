defaults: [base, _self_]

name: HuggingFaceTB/SmolVLM-256M-Instruct
processor_kwargs: {do_image_splitting: false}  # A picture is then 64 features, and not up to 1,088.
