"""Times a report on a generated sweep: `python -m benchmarks.report [RUNS] [PROMPTS]`."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rlexp.tracking.folder import HELD_OUT, METRICS, SCORES, open_run_folder

_STEPS, _EVERY, _SEEDS, _RATES = 100, 50, 5, 8
_TEXT = "The answer follows from the sum of the two parts. " * 6


def main(runs: int = 200, prompts: int = 5000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(runs):
            _write_run(Path(folder, str(number)), number, prompts)
        for title in ("With held_out_scores.jsonl", "From samples, as for older runs"):
            start = time.perf_counter()
            command = [sys.executable, "-m", "rlexp", "report", folder]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
            print(f"{title}: {time.perf_counter() - start:.1f} s, {peak:.2f} GiB")
            for file in Path(folder).glob(f"*/{SCORES}"):
                file.unlink()


def _write_run(path: Path, number: int, prompts: int) -> None:
    random, (setting, seed) = np.random.default_rng(number), divmod(number, _SEEDS)
    size, rate = divmod(setting, _RATES)
    settings = {"seed": seed, "train": {"lr": rate, "batch_size": size}}
    rows = [f"rows.jsonl, line {n}" for n in range(prompts)]
    with open_run_folder(path, settings, path.name) as run:
        for step in range(_STEPS + 1):
            skill = 0.2 + step / _STEPS * rate / 16
            figures = {"reward": skill, "loss": 0, "grad_norm": 1, "token_mult_prob_error": 1}
            metrics = {f"train/{name}": value for name, value in figures.items() if step}
            if step % _EVERY == 0:
                rewards = ((random.random(prompts) < skill) * 1.0).tolist()
                metrics["validation/reward"] = float(np.mean(rewards))
                record = {"section": "validation", "rows": rows, "hashes": rows}
                run.append(SCORES, step, [record | {"scores": {"reward": rewards}}])
                texts = ({"row": row, "prompt": row, "completion": _TEXT} for row in rows)
                pairs = zip(texts, rewards, strict=True)
                run.append(HELD_OUT, step, (text | {"reward": r} for text, r in pairs))
            run.append(METRICS, step, [metrics])
        run.update_status(step=_STEPS, dtype="float32")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
