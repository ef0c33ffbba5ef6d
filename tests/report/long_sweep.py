"""A sweep of 12 runs and 300 steps, with faults planted at known tokens."""

import itertools
import math
from dataclasses import asdict

import numpy as np

from rlexp.tracking.folder import HELD_OUT, METRICS, SAMPLES, WORST, open_run_folder
from rlexp.tracking.sweep_record import JobRecord, SweepRecord
from rlexp.types import Sample

# Each is a run's folder and a step.
PLANTED, SPIKE, NOT_FINITE = ("10", 137), ("2", 222), ("4", 61)
# The gap at one token of a sample that samples.jsonl does not hold, and that token.
_FAULTS = {PLANTED: (-3.25, "\n"), SPIKE: (0.0137, " spike"), NOT_FINITE: (math.nan, " lost")}


def record_long_sweep(folder):
    entries = []
    for number, (lr, size, seed) in enumerate(itertools.product((1e-6, 2e-6), (1, 2), range(3))):
        settings = {"train.lr": lr, "parallelism.tp_size": size, "seed": seed}
        swept = {key: str(value) for key, value in settings.items()}
        entries.append(JobRecord(number, str(number), f"job {number}", swept))
        with open_run_folder(folder / str(number), settings | {"model.name": "tiny"}, "") as run:
            _record_steps(run, lr, np.random.default_rng([seed, round(lr * 1e6)]))
        if number == 1:
            run.fail(MemoryError("planted"))
    SweepRecord(None, None, entries).write(folder)


def _record_steps(run, lr, random):
    for step in range(301):
        reward, metrics = 0.9 - 0.7 * math.exp(-step * lr * 5e3), {}
        if step:
            samples = [_sample(run.path.name, step, n, random) for n in range(7)]
            gaps = abs(np.array([np.subtract(s.logprobs, s.trainer_logprobs) for s in samples]))
            run.append(SAMPLES, step, map(asdict, samples[:6]))
            run.append(WORST, step, [asdict(samples[gaps.max(1).argmax()])])
            noisy = reward + random.normal(0, 0.04)
            figures = {"reward": noisy, "reward/right": noisy * 0.8, "reward/short": noisy * 0.2}
            figures |= {"token_mult_prob_error": np.exp(gaps).mean(), "loss": 0, "grad_norm": 2}
            metrics = {f"train/{name}": float(value) for name, value in figures.items()}
            metrics |= {"timing/step": 2.0, "timing/generate": 1.5, "timing/train": 0.5}
        if step % 50 == 0:
            metrics |= {"validation/reward": reward, "validation/reward_stderr": 0.03}
            answer = {"prompt": "Held out", "completion": f"{run.path.name} at {step}", "reward": 1}
            run.append(HELD_OUT, step, [answer])
        run.append(METRICS, step, [metrics])
    run.update_status(dtype="float32", error_threshold=1.001, step=300)


def _sample(run, step, index, random):
    """Three answer each prompt, and the first two of them alike."""
    answer = f" {step + int(run) + index % 3 // 2}"
    tokens = ["The", " sum", " of", " the", " two", " numbers", " is", answer, "."]
    gaps = random.normal(0, 2e-6, 9)
    if index == 6 and (run, step) in _FAULTS:
        gap, tokens[5] = _FAULTS[run, step]
        gaps = random.normal(0, 0.01 * abs(np.nan_to_num(gap)), 9)
        gaps[5] = gap
    logprobs, prompt = (-0.5,) * 9, f"What is {step} + {index // 3}?"
    trainer = tuple((gaps - 0.5).tolist())
    return Sample(prompt, "".join(tokens), 1.0, (1,), (2,) * 9, logprobs, trainer, 0, {}, tokens)
