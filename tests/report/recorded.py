"""Run folders with chosen figures."""

import numpy as np

from rlexp.report.metrics import ERROR
from rlexp.tracking.folder import HELD_OUT, METRICS, SCORES, RunFolder, open_run_folder
from tests.commands import read_lines, write_lines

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


def record_scored(path, first, last, *, right="right", parts=None, by_samples=False, **options):
    """A run with each held-out prompt's reward at its first and last step.

    `parts` has the same pair for each part of the reward. With `by_samples`, it is an older run,
    which has only its samples to show for them.
    """
    record(path, held_out=(np.mean(first), np.mean(last)), **options)
    run, rows = RunFolder(path), [f"rows.jsonl, line {n + 1}" for n in range(len(first))]
    lines = read_lines(path / METRICS)
    for end, (step, rewards) in enumerate([(0, first), (lines[-1]["step"], last)]):
        scores = {"reward": rewards} | {f"reward/{k}": v[end] for k, v in (parts or {}).items()}
        scores = {name: np.array(values, float).tolist() for name, values in scores.items()}
        lines[-end] |= {f"validation/{name}": np.mean(values) for name, values in scores.items()}
        samples = [
            {
                "prompt": f"Question {n}",
                "completion": right if reward else "wrong",
                "reward": reward,
            }
            | ({} if by_samples else {"row": rows[n]})
            for n, reward in enumerate(scores["reward"])
        ]
        run.append(HELD_OUT, step, samples)
        if not by_samples:
            hashes = [f"{n:08x}" for n in range(len(rows))]
            scored = {"section": "validation", "rows": rows, "hashes": hashes, "scores": scores}
            run.append(SCORES, step, [scored])
    write_lines(path / METRICS, lines)
