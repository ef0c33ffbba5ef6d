"""What happens when token_mult_prob_error passes its threshold."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from rlexp import console
from rlexp.config.schema import Config
from rlexp.errors import RunError
from rlexp.tracking.folder import MISMATCHES, RunFolder
from rlexp.types import Metrics, Sample

_SAVED_PER_STEP = 4
_BEYOND_ROUNDING = 4
_FAR = 2  # a gap in nats
_FEWEST_FAR, _SHARE_FAR = 3, 0.005  # So many tokens beyond it are more than bad luck.


@dataclass
class MismatchWatch:
    config: Config
    trainer_dtype: str
    threshold: float
    folder: RunFolder
    spelled: Callable[[Sequence[Sample]], Sequence[Sample]]
    _passed: bool = False  # whether any step was within the threshold
    _warned: bool = False

    def check(self, step: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        if (error := metrics.get("train/token_mult_prob_error")) is None:
            return
        if error <= self.threshold:
            self._passed = True
            return
        worst = heapq.nlargest(_SAVED_PER_STEP, samples, key=_gap)
        self.folder.log_mismatches(step, self.spelled(worst))
        text = (
            f"token_mult_prob_error is {error:.6f} at step {step}, past {self.threshold}: the "
            "trainer is not scoring the distribution that the generator sampled. The worst "
            f"sequences are in {MISMATCHES}. Likely causes:"
        ) + "".join(f"\n  - {cause}" for cause in self._causes())
        if self.config.backend.on_mismatch == "stop":
            raise RunError(f"{text}\nThe run stopped because backend.on_mismatch=stop.")
        if self.config.backend.on_mismatch == "auto" and self._is_beyond_rounding(samples):
            raise RunError(
                f"{text}\nThe run stopped, since rounding cannot explain that. "
                "backend.on_mismatch=warn goes on regardless."
            )
        if not self._warned:
            self._warned = True
            console.warn(text)

    def _is_beyond_rounding(self, samples: Sequence[Sample]) -> bool:
        """Says whether tokens typically differ by several times the threshold, or several by far.

        The error itself is a mean of exponentials, which one unlucky token can raise at will.
        """
        gaps = [gap for sample in samples for gap in _gaps(sample) if not math.isnan(gap)]
        if sum(gap > _FAR for gap in gaps) >= max(_FEWEST_FAR, _SHARE_FAR * len(gaps)):
            return True
        allowed = _BEYOND_ROUNDING * math.log(self.threshold)
        return bool(gaps) and fmean(min(gap, 1) for gap in gaps) > allowed

    def _causes(self) -> list[str]:
        config, causes = self.config, []
        if getattr(config.backend, "dtype", None) not in (None, self.trainer_dtype):
            causes.append(
                "only one side is in bfloat16, which rounds small updates away: set "
                "backend.dtype=null"
            )
        elif self._passed:
            causes.append(
                "earlier steps agreed, so suspect what training changes: a cached copy of the "
                "weights, or a policy that has become unstable (lower train.lr)"
            )
        if self.threshold > 1.001:
            causes.append("16-bit rounding: try model.dtype=float32")
        if config.sampling.top_p < 1 or config.sampling.top_k:
            # Under staleness that metric is of the stale batch, and says nothing of the probe.
            evidence = "" if config.train.staleness else ": see train/forced_fraction"
            causes.append(f"the two sides cut top-p or top-k differently{evidence}")
        if config.backend.name == "vllm":
            causes.append("vLLM's version of this model or backend.engine_args: try backend=torch")
        if config.parallelism.ranks > 1:
            causes.append("the layout: try parallelism=single")
        return causes or ["the model's cached decoding differs from its full forward pass"]


def _gaps(sample: Sample) -> list[float]:
    gaps = [abs(g - p) for g, p in zip(sample.logprobs, sample.trainer_logprobs, strict=True)]
    return list(itertools.compress(gaps, sample.loss_mask)) if sample.loss_mask else gaps


def _gap(sample: Sample) -> float:
    gap = fmean(_gaps(sample) or [0])
    return math.inf if math.isnan(gap) else gap
