"""Run folders with chosen figures."""

import numpy as np

from rlexp.report.metrics import ERROR
from rlexp.tracking.folder import open_run_folder

RISING = tuple(np.linspace(0.2, 0.7, 12))


def record(
    path, rewards=RISING, errors=1.000001, held_out=(0.2, 0.7), *, more=None, samples=(), **config
):
    """`config` has __ for each dot. tp_size is the folder's name up to a dash."""
    settings = {"parallelism.tp_size": path.name.partition("-")[0], "seed": 0}
    settings |= {key.replace("__", "."): value for key, value in config.items()}
    errors = np.broadcast_to(errors, len(rewards))
    with open_run_folder(path, settings, path.name) as run:
        run.update_status(dtype="float32", error_threshold=1.001)
        evaluations = [{"validation/reward": r, "validation/reward_stderr": 0.03} for r in held_out]
        run.log(0, evaluations[0], [])
        for step, (reward, error) in enumerate(zip(rewards, errors, strict=True), start=1):
            metrics = {"train/reward": reward, "train/loss": 0.0, ERROR: float(error)}
            metrics |= {"train/grad_norm": 3.0, "train/tokens": 600, "timing/step": 2.0}
            metrics |= {"timing/generate": 1.5, "timing/train": 0.5} | (more or {})
            run.log(step, metrics | (evaluations[1] if step == len(rewards) else {}), samples)


def noisy(seed, end):
    """Keyword arguments of `record` for a run that ends at a held-out reward."""
    rewards = np.linspace(0.2, end, 12) + np.random.default_rng(int(1000 * end)).normal(0, 0.05, 12)
    return {"seed": seed, "rewards": tuple(rewards), "held_out": (0.2, end)}
