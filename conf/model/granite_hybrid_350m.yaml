defaults: [base, _self_]

name: ibm-granite/granite-4.0-h-350m  # Mamba 2
