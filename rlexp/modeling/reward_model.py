"""A sequence-classification model that scores texts. It runs whole, as stock transformers'."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import AutoModelForSequenceClassification

from rlexp import heartbeat
from rlexp.errors import UsageError
from rlexp.modeling.source import fetch_weights
from rlexp.types import Encoding


@dataclass(frozen=True)
class RewardModelSpec:
    name: str  # a hub id or a folder
    label: int | None  # whose probability is the score. None takes the model's only logit.
    dtype: str
    trust_remote_code: bool


class RewardModel:
    def __init__(self, spec: RewardModelSpec, device: str) -> None:
        self._label, self._device = spec.label, device
        module, loaded = AutoModelForSequenceClassification.from_pretrained(
            fetch_weights(spec.name),
            dtype=getattr(torch, spec.dtype),
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
        if missing := sorted(loaded["missing_keys"]):
            raise UsageError(
                f"The reward model {spec.name} has no weights for {', '.join(missing[:3])}, so "
                "its scores would be random."
            )
        for config in (module.config, module.config.get_text_config()):
            # Without a pad token transformers refuses a batch, though nothing here is padded.
            if getattr(config, "pad_token_id", None) is None:
                config.pad_token_id = -1
            config.use_cache = False
        self._module = module.to(device).eval()

    @torch.no_grad()
    def score(self, sequences: Sequence[Encoding]) -> list[float]:
        """Scores sequences of one length in one pass."""
        ids = torch.tensor([each.ids for each in sequences], device=self._device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if any(any(each.type_ids) for each in sequences):
            inputs["token_type_ids"] = ids.new_tensor([each.type_ids for each in sequences])
        logits = self._module(**inputs).logits.float()  # [sequences, labels]
        heartbeat.beat()
        if self._label is None:
            return logits[:, 0].tolist()
        apart = self._module.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if apart else logits.softmax(-1))[:, self._label].tolist()
