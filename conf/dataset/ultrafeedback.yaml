# DPO: chosen and rejected conversations.
defaults: [file, _self_]

path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
eval_split: test_prefs
eval_size: 64
