"""Times GRPO with a generator of its own, in turn with the trainer and beside it."""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from unittest import mock

import torch

import rlexp
from benchmarks import workloads
from rlexp import console
from rlexp.console import exit_on_error
from rlexp.errors import UsageError
from rlexp.types import Metrics

_WARM_UP = 3  # In these steps the first rollouts are sampled, and memory is first touched.
_PHASES = ("step", "generate", "reward", "train", "refit", "trainer_idle", "generator_idle")
_HEADER = ("s/step", "generate", "reward", "train", "refit", "idle: trainer", "generator")


def mean_seconds(options: argparse.Namespace, staleness: int, pause: float) -> Metrics:
    """Runs the `short` workload, and leaves out the last steps, for which nothing is sampled."""
    workload, steps = workloads.WORKLOADS["short"], _WARM_UP + options.steps + staleness
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_rows(workload, steps, file := Path(folder, "rows.jsonl"))
        rows = (json.dumps(row | {"pause": pause}) for row in workloads.read_rows(str(file)))
        file.write_text("\n".join(rows))
        settings = {
            "model.name": options.model,
            "cluster.device": options.device,
            "backend.colocated": False,
            "dataset.path": str(file),
            "dataset.reward": f"{workloads.__file__}:never_flat_and_slow",
            "dataset.reward_timeout": 60 + pause,
            "sampling.max_new_tokens": workload.new_tokens,
            "train.batch_size": workload.batch_size,
            "train.lr": workloads.LEARNING_RATE,
            "train.steps": steps,
            "train.staleness": staleness,
            "eval.every": 0,
            "checkpoint.every": 0,
        }
        overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        config = rlexp.load_config("dataset=file", "logger=none", *overrides, *options.overrides)
        # Sides that take turns would each use all cores, where on GPUs each has only its own.
        threads = max(1, torch.get_num_threads() // (1 if staleness else 2))
        cores = mock.patch.object(torch, "get_num_threads", return_value=threads)
        with cores, redirect_stdout(io.StringIO()):
            timed = rlexp.train(config, out=Path(folder, "run")).metrics[_WARM_UP:]
    return {name: fmean(m[f"timing/{name}"] for m in timed[: options.steps]) for name in _PHASES}


def main() -> None:
    parser = argparse.ArgumentParser("make bench-overlap ARGS=", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings, such as backend=vllm")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4, help="timed, after three to warm up (4)")
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    options = parser.parse_args()
    table = [["reward", "staleness", *_HEADER, "against 0", "step / slowest part"]]
    with exit_on_error():
        if options.steps < 1:
            raise UsageError("--steps must be at least 1.")
        pause = 0.0
        for reward in ("quick", "as long as a step"):
            in_turn, beside = (mean_seconds(options, staleness, pause) for staleness in (0, 1))
            for staleness, found in enumerate((in_turn, beside)):
                slowest = max(found[name] for name in ("generate", "reward", "train"))
                ratios = in_turn["step"] / found["step"], found["step"] / slowest
                seconds = (f"{found[name]:.2f}" for name in _PHASES)
                table.append([reward, str(staleness), *seconds, *(f"{r:.2f} x" for r in ratios)])
            pause = in_turn["step"]
    console.table(table)


if __name__ == "__main__":
    main()
