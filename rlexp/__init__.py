"""GRPO, DPO and SFT experiments whose result does not depend on the parallel layout."""
