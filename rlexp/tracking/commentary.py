"""What the console says as a run goes: one line per step, and a warning where one is due."""

import math
import re
from collections import deque
from statistics import median

from rlexp import console
from rlexp.types import Metrics, Sample

_STEPS_PER_SAMPLE = 10
_SAMPLE_CHARACTERS = 160
_FLAT_STEPS_BEFORE_WARNING = 10
_NEARLY_ALL = 0.85
_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/teacher_kl": "teacher KL {:.4f}",
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.2f}",
    "train/margin": "margin {:.3f}",
    "train/grad_norm": "grad norm {:.2f}",
    "train/token_mult_prob_error": "prob error {:.6f}",
    "train/stale_prob_error": "stale {:.3f}",
    "train/mean_gen_tokens_per_sample": "tokens {:.1f}",
    "timing/step": "{:.1f}s",
    "validation/reward": "held-out reward {:.3f}",
    "validation/teacher_kl": "held-out teacher KL {:.4f}",
    "validation/loss": "held-out loss {:.4f}",
    "validation/accuracy": "held-out accuracy {:.2f}",
}
REWARD_PART = re.compile(r"train/reward/([^/]+)")
SET_SCORE = re.compile(r"validation/(?:source|benchmark)/([^/]+)/(reward|teacher_kl|loss|accuracy)")


class Commentary:
    def __init__(self, steps: int, evaluated_every: int = 0, metric: str | None = None) -> None:
        self._steps, self._evaluated_every = steps, evaluated_every
        self._step_seconds, self._evaluation_seconds = deque[float](maxlen=20), 0.0
        self._flat_steps, name = 0, (metric or "reward").removeprefix("validation/")
        form = f"held-out {name.replace('{', '{{').replace('}', '}}')} {{:.3f}}"
        self._shown = _SHOWN | {f"validation/{name}": _SHOWN.get(f"validation/{name}", form)}
        self._warnings = console.Warnings()

    def log(self, step: int, metrics: Metrics, epoch: float | None = None) -> None:
        figures = {
            name: form.format(metrics[name])
            for name, form in self._shown.items()
            if name in metrics
        }
        parts = [f"{m[1]} {metrics[m[0]]:.3f}" for m in map(REWARD_PART.fullmatch, metrics) if m]
        if len(parts) > 1 and "train/reward" in figures:
            figures["train/reward"] += f" ({', '.join(parts)})"
        line = [f"step {step:{len(str(self._steps))}}/{self._steps}", *figures.values()]
        if epoch is not None:
            line.append(f"epoch {epoch:.2f}" if epoch >= 0.1 else f"epoch {epoch:.2g}")
        if left := self._seconds_left(step, metrics):
            line.append(f"{_duration(left)} left")
        console.say("  ".join(line))
        matches = map(SET_SCORE.fullmatch, metrics)
        if scores := [f"{m[1]} {m[2]} {metrics[m[0]]:.3f}" for m in matches if m]:
            console.say("  ".join(["  held out:", *scores]))
        self._warn(step, metrics)

    def show_sample(self, step: int, sample: Sample) -> None:
        if step == 1 or step % _STEPS_PER_SAMPLE == 0:
            prompt, completion = (
                console.shortened(repr(text), _SAMPLE_CHARACTERS)
                for text in (sample.prompt, sample.completion)
            )
            reward = "no reward" if sample.reward is None else f"reward {sample.reward:g}"
            console.say(f"  sample: {prompt} -> {completion}, {reward}")

    def _seconds_left(self, step: int, metrics: Metrics) -> float:
        """Estimates from the recent steps and the last evaluation. Saving is not counted."""
        self._evaluation_seconds = metrics.get("timing/evaluate", self._evaluation_seconds)
        if "timing/step" not in metrics or step >= self._steps:
            return 0
        self._step_seconds.append(metrics["timing/step"])
        every = self._evaluated_every
        evaluations = math.ceil(self._steps / every) - step // every if every else 0
        training = (self._steps - step) * median(self._step_seconds)
        return training + evaluations * self._evaluation_seconds

    def _warn(self, step: int, metrics: Metrics) -> None:
        if not all(math.isfinite(metrics.get(f"train/{n}", 0)) for n in ("loss", "grad_norm")):
            console.warn(
                "The loss or the gradient is not finite, so the update is skipped "
                f"({metrics['train/skipped_updates']:g} so far)."
            )
        if metrics.get("train/unscored"):
            self._warnings.once(
                "Some completions have no score. One to which no reward applies gets an advantage "
                "of 0, and one that its scorer failed on the lowest reward. train/unscored counts "
                "them."
            )
        calls = metrics.get("train/tool_calls")
        if calls and metrics["train/tool_errors"] >= _NEARLY_ALL * calls:
            self._warnings.once(
                "Nearly every tool call ended in an error. samples.jsonl has their messages."
            )
        if metrics.get("train/reward/math/undecided"):
            self._warnings.once(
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
        # A teacher scores every token, so it needs no completion to reach its answer.
        needs_answers = "train/reward" in metrics or "train/teacher_kl" not in metrics
        share = metrics.get("train/truncation_rate", 0)
        if step == 1 and needs_answers and share >= _NEARLY_ALL:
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


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
