defaults: [base, _self_]

name: ibm-granite/granite-3.1-1b-a400m-instruct  # 32 experts, of which a token takes 8
