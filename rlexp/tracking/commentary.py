"""What the console says as a run goes: one line per step, and a warning where one is due."""

import math
import re

from rlexp import console
from rlexp.types import Metrics

_FLAT_STEPS_BEFORE_WARNING = 10
_NEARLY_ALL = 0.85
_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.2f}",
    "train/margin": "margin {:.3f}",
    "train/grad_norm": "grad norm {:.2f}",
    "train/token_mult_prob_error": "prob error {:.6f}",
    "train/mean_gen_tokens_per_sample": "tokens {:.1f}",
    "timing/step": "{:.1f}s",
    "validation/reward": "held-out reward {:.3f}",
    "validation/loss": "held-out loss {:.4f}",
    "validation/accuracy": "held-out accuracy {:.2f}",
}
_SOURCE_SCORE = re.compile(r"validation/source/([^/]+)/(reward|loss|accuracy)")


class Commentary:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._flat_steps = 0
        self._warned: set[str] = set()

    def log(self, step: int, metrics: Metrics) -> None:
        figures = [form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics]
        console.say("  ".join([f"step {step:{len(str(self._steps))}}/{self._steps}", *figures]))
        matches = map(_SOURCE_SCORE.fullmatch, metrics)
        if scores := [f"{m[1]} {m[2]} {metrics[m[0]]:.3f}" for m in matches if m]:
            console.say("  ".join(["  held out:", *scores]))

        if not all(math.isfinite(metrics.get(f"train/{n}", 0)) for n in ("loss", "grad_norm")):
            console.warn(
                "The loss or the gradient is not finite, so the update is skipped "
                f"({metrics['train/skipped_updates']:g} so far)."
            )
        if metrics.get("train/unscored"):
            self._warn_once(
                "No reward applies to some completions, so they get an advantage of 0. "
                "train/unscored counts them."
            )
        if metrics.get("train/reward/math/undecided"):
            self._warn_once(
                "math-verify failed or timed out on some completions, so they score 0. "
                "train/reward/math/undecided is their share."
            )
        self._flat_steps = self._flat_steps + 1 if metrics.get("train/flat_groups") == 1 else 0
        if self._flat_steps == _FLAT_STEPS_BEFORE_WARNING:
            console.warn(
                f"For {self._flat_steps} steps, rewards have not varied within any group, so there "
                "is nothing to learn from. Read samples.jsonl: the task may be too hard or too "
                "easy, or the reward may not fit the answers."
            )
        if step == 1 and (share := metrics.get("train/truncation_rate", 0)) >= _NEARLY_ALL:
            console.warn(
                f"{share:.0%} of the completions were cut off at sampling.max_new_tokens, so few "
                "can have reached an answer. Raise it, or set sampling.stop. A model that thinks "
                "first may take +dataset.chat_template_kwargs.enable_thinking=false."
            )
        if step == 1 and (share := metrics.get("train/saturation", 0)) >= 0.25:
            console.warn(
                f"The starting margins already saturate the loss on {share:.0%} of the first "
                "batch: the reference is far from the policy. Lower algorithm.beta, or set "
                "algorithm.length_average=true."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            console.warn(text)
