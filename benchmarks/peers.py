"""The trials of TRL and of transformers' `generate`."""

import os
from contextlib import ExitStack
from typing import Any

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    PrinterCallback,
    TrainerCallback,
)
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    SFTConfig,
    SFTTrainer,
)

from benchmarks import workloads
from benchmarks.trial import Meter, Trial
from rlexp.datasets.tasks.lookup import lookup
from rlexp.modeling.loading import freeze_towers
from rlexp.runtime.memory import tune_process

_ROLES = {"prompt": "user", **dict.fromkeys(("chosen", "rejected", "completion"), "assistant")}


def train(trial: Trial, meter: Meter) -> None:
    if trial.tuned_allocator:
        tune_process("cpu")
    trainers = {"grpo": _grpo, "dpo": _dpo, "kto": _kto, "sft": _sft}
    trainer = trainers[trial.workload.algorithm](trial, meter)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Timing(meter))
    trainer.train()
    if trial.workload.algorithm in ("dpo", "kto"):
        rows = trainer.train_dataset.iter(trial.workload.batch_size)
        for step, batch in zip(meter.steps, rows, strict=True):
            replies = batch.get("completion_ids") or batch["chosen_ids"] + batch["rejected_ids"]
            step.tokens = sum(map(len, replies))


def generate(trial: Trial, meter: Meter) -> None:
    dtype = torch.bfloat16 if trial.device == "cuda" else torch.float32
    model = _model(trial).to(trial.device, dtype)
    tokenizer = AutoTokenizer.from_pretrained(trial.model, padding_side="left")
    for index, batch in enumerate(_dataset(trial).iter(trial.workload.batch_size)):
        prompts = tokenizer.apply_chat_template(
            batch["prompt"], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(trial.device)
        with meter.timing(index) as step:
            output = model.generate(
                **prompts,
                do_sample=True,
                top_k=0,
                num_return_sequences=workloads.GROUP_SIZE,
                min_new_tokens=0 if trial.workload.uneven else trial.workload.new_tokens,
                max_new_tokens=trial.workload.new_tokens,
                eos_token_id=tokenizer.eos_token_id,  # as on our side
            )
        is_end = output[:, prompts["input_ids"].shape[1] :] == tokenizer.eos_token_id
        step.tokens = int((is_end.cumsum(1) == is_end).sum())  # Padding follows the first end.


def _grpo(trial: Trial, meter: Meter) -> GRPOTrainer:
    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        meter.current.tokens += sum(map(len, completion_ids))
        return workloads.never_flat(**columns)

    config = GRPOConfig(
        **_settings(trial, trial.workload.batch_size * workloads.GROUP_SIZE),
        num_generations=workloads.GROUP_SIZE,
        max_completion_length=trial.workload.new_tokens,
        beta=0,
        loss_type="dapo",
        shuffle_dataset=False,
    )
    inputs = _inputs(trial)
    if turns := trial.workload.max_turns:
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        config.max_tool_calling_iterations = turns - 1
        tokenizer = AutoTokenizer.from_pretrained(trial.model, padding_side="left")
        tokenizer.chat_template = workloads.tool_template().read_text()
        inputs |= {"tools": [lookup], "processing_class": tokenizer}
    return GRPOTrainer(_model(trial), reward, config, **inputs)


def _dpo(trial: Trial, _: Meter) -> DPOTrainer:
    settings = _settings(trial, trial.workload.batch_size)
    config = DPOConfig(**settings, max_length=None, train_sampling_strategy="sequential")
    reference = None if trial.workload.lora else _model(trial)  # TRL turns an adapter off.
    return DPOTrainer(_model(trial), reference, config, **_inputs(trial))


def _kto(trial: Trial, _: Meter) -> KTOTrainer:
    config = KTOConfig(**_settings(trial, trial.workload.batch_size), max_length=None)
    return KTOTrainer(_model(trial), _model(trial), config, **_inputs(trial))


def _sft(trial: Trial, meter: Meter) -> SFTTrainer:
    settings = _settings(trial, trial.workload.batch_size)
    config = SFTConfig(**settings, max_length=None, train_sampling_strategy="sequential")
    trainer = SFTTrainer(_model(trial), config, **_inputs(trial))
    compute_loss = trainer.compute_loss

    def counted(model: Any, inputs: dict[str, Any], *more: Any, **named: Any) -> Any:
        meter.current.tokens += int((inputs["labels"] >= 0).sum())
        return compute_loss(model, inputs, *more, **named)

    trainer.compute_loss = counted
    return trainer


def _inputs(trial: Trial) -> dict[str, Any]:
    sizes = {"r": workloads.LORA_RANK, "lora_alpha": workloads.LORA_ALPHA}
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes)
    inputs = {
        "train_dataset": _dataset(trial),
        "peft_config": lora if trial.workload.lora else None,
    }
    if trial.workload.pictures:
        options = workloads.PROCESSOR_KWARGS | {
            "padding_side": "left" if trial.workload.new_tokens else "right"
        }
        inputs["processing_class"] = AutoProcessor.from_pretrained(trial.model, **options)
        inputs["train_dataset"] = inputs["train_dataset"].cast_column("image", Image())
    return inputs


def _settings(trial: Trial, rows: int) -> dict[str, Any]:
    cuda = trial.device == "cuda"
    micro_batch = trial.trl_micro_batch or (rows if cuda else trial.workload.trl_micro_batch)
    micro_batch = min(micro_batch, rows)
    return {
        "output_dir": trial.folder,
        "use_cpu": not cuda,
        "bf16": cuda,  # as rlexp's model.dtype=auto
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "learning_rate": workloads.LEARNING_RATE,
        "max_steps": trial.steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _model(trial: Trial) -> Any:
    kind = AutoModelForImageTextToText if trial.workload.pictures else AutoModelForCausalLM
    options: dict[str, Any] = {"dtype": torch.float32}
    if trial.workload.four_bit:
        dtype = torch.bfloat16 if trial.device == "cuda" else torch.float32
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
        options["device_map"] = trial.device
    model = kind.from_pretrained(trial.model, **options)
    freeze_towers(model, ())
    return model


def _dataset(trial: Trial) -> Dataset:
    rows = workloads.read_rows(trial.rows)[: trial.steps * trial.workload.batch_size]
    return Dataset.from_list(
        [
            row
            | {
                k: [{"role": role, "content": row[k]}]
                for k, role in _ROLES.items()
                if isinstance(row.get(k), str)
            }
            for row in rows
        ],
        on_mixed_types="use_json",  # Only some messages have tool calls.
    )


class _Timing(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter, self._open = meter, ExitStack()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._open.enter_context(self._meter.timing(len(self._meter.steps)))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._open.close()
