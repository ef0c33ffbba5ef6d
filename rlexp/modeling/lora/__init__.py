"""LoRA adapters: their layers, their targets, and PEFT's folders."""
