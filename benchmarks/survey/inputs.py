"""The models, rows and runs that the survey's features are given. Each is made once."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.shapes import config_of, save_model, save_tokenizer
from benchmarks.workloads import prose
from rlexp.tracking.folder import HELD_OUT, METRICS, SCORES, open_run_folder

_STEPS, _EVERY, _SEEDS, _RATES = 100, 50, 5, 8
_TEXT = "The answer follows from the sum of the two parts. " * 6
_COLUMNS = {"sft": ("completion",), "dpo": ("chosen", "rejected"), "kto": ("completion",)}


@dataclass(frozen=True)
class Inputs:
    folder: Path

    def model(self, shape: str = "tiny") -> Path:
        if not (path := self.folder / shape).exists():
            save_model(shape, path)
        return path

    def weightless(self, shape: str) -> Path:
        if not (path := self.folder / f"weightless {shape}").exists():
            save_tokenizer(config := config_of(shape), path)
            config.save_pretrained(path)
        return path

    def rows(self, count: int, algorithm: str = "grpo") -> Path:
        if not (path := self.folder / f"{algorithm}_{count}.jsonl").exists():
            rng = random.Random(count)
            path.write_text("".join(json.dumps(_row(rng, algorithm)) + "\n" for _ in range(count)))
        return path

    def sweep(self, runs: int, prompts: int = 5000) -> Path:
        """Returns a folder of made-up runs, which differ in their seed and two settings."""
        if not (path := self.folder / f"sweep_{runs}_{prompts}").exists():
            for number in range(runs):
                _write_run(path / str(number), number, prompts)
        return path


def _row(rng: random.Random, algorithm: str) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": prose(rng, rng.randint(2, 8))}
    row |= {column: prose(rng, rng.randint(1, 8)) for column in _COLUMNS.get(algorithm, ())}
    return row | {"label": rng.random() < 0.5} if algorithm == "kto" else row


def _write_run(path: Path, number: int, prompts: int) -> None:
    rng, (setting, seed) = np.random.default_rng(number), divmod(number, _SEEDS)
    size, rate = divmod(setting, _RATES)
    settings = {"seed": seed, "train": {"lr": rate, "batch_size": size}}
    rows = [f"rows.jsonl, line {n}" for n in range(prompts)]
    with open_run_folder(path, settings, path.name) as run:
        for step in range(_STEPS + 1):
            skill = 0.2 + step / _STEPS * rate / 16
            figures = {"reward": skill, "loss": 0, "grad_norm": 1, "token_mult_prob_error": 1}
            metrics = {f"train/{name}": value for name, value in figures.items() if step}
            if step % _EVERY == 0:
                rewards = ((rng.random(prompts) < skill) * 1.0).tolist()
                metrics["validation/reward"] = float(np.mean(rewards))
                record = {"section": "validation", "rows": rows, "hashes": rows}
                run.append(SCORES, step, [record | {"scores": {"reward": rewards}}])
                texts = ({"row": row, "prompt": row, "completion": _TEXT} for row in rows)
                pairs = zip(texts, rewards, strict=True)
                run.append(HELD_OUT, step, (text | {"reward": r} for text, r in pairs))
            run.append(METRICS, step, [metrics])
        run.update_status(step=_STEPS, dtype="float32")
