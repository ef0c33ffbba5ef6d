"""A sequence-classification model that scores texts. It runs whole, as stock transformers'."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from rlexp.errors import UsageError
from rlexp.modeling.source import fetch_weights
from rlexp.process import heartbeat
from rlexp.types import Encoding


@dataclass(frozen=True)
class RewardModelSpec:
    name: str  # a hub id or a folder
    label: int | None  # whose output is the score. None takes the model's only one.
    dtype: str
    trust_remote_code: bool
    adapter: str | None = None  # a PEFT folder or hub id, of which `name` is the base
    outputs: int | None = None  # of the adapter's own head


def adapter_tensors(adapter: str) -> dict[str, Tensor]:
    """Returns an adapter's factors and any whole layers, such as a head, by the model's names."""
    from peft import load_peft_weights

    stored = load_peft_weights(adapter, "cpu")
    return {key.removeprefix("base_model.model."): tensor for key, tensor in stored.items()}


class RewardModel:
    def __init__(self, spec: RewardModelSpec, device: str) -> None:
        self._label, self._device = spec.label, device
        module, loaded = AutoModelForSequenceClassification.from_pretrained(
            fetch_weights(spec.name),
            dtype=getattr(torch, spec.dtype),
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            **{"num_labels": spec.outputs} if spec.outputs else {},
        )
        absent = set(loaded["missing_keys"])
        if spec.adapter:
            from peft import PeftModel

            absent -= adapter_tensors(spec.adapter).keys()
            module = PeftModel.from_pretrained(module, spec.adapter).merge_and_unload()
        if missing := sorted(absent):
            raise UsageError(
                f"The reward model {spec.adapter or spec.name} has no weights for "
                f"{', '.join(missing[:3])}, so its scores would be random."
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
        return _outputs(logits, self._module.config)[:, self._label or 0].tolist()


def _outputs(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Turns logits into what the model was trained to predict, as its config says."""
    function = getattr(config, "function_to_apply", None) or {
        "regression": "none",
        "multi_label_classification": "sigmoid",
    }.get(config.problem_type, "softmax" if logits.shape[1] > 1 else "none")
    return {"sigmoid": logits.sigmoid(), "softmax": logits.softmax(-1)}.get(
        function.lower(), logits
    )
