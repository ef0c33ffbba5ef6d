"""`rlexp diff`: what differed between two runs, where they first part, and why."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlexp import console
from rlexp.checkpoints.folder import run_of
from rlexp.config.keys import has_trait
from rlexp.config.schema import Trait
from rlexp.errors import UsageError
from rlexp.report.differences import Difference, differences
from rlexp.report.divergence import Divergence, RunComparison, Stage
from rlexp.report.runs import Run, read_run, run_folders
from rlexp.tracking.folder import BATCHES

# The differences that can show first at each stage, by their keys or the starts of their keys.
_MODEL = ("model.name", "model.revision", "model.tie_word_embeddings", "adapter.path")
_ENVIRONMENT = ("environment", "environment.")
_ROWS = ("seed", "train", "held_out", "dataset.", "template_date", "model.chat_template")
_SAMPLING = ("seed", "sampling.", "eval.temperature", "eval.samples", "backend.name", *_MODEL)
_GRADING = (
    *_ENVIRONMENT,
    "reward",
    "dataset.reward",
    "dataset.judge",
    "dataset.mix",
    "dataset.answer_",
    "train",
    "held_out",
)
_LEARNING = ("train.", "algorithm.", "adapter.", "custom_code", *_MODEL)
_SUSPECTS = {
    Stage.PROMPTS: (*_ROWS, *_ENVIRONMENT, "train.batch_size", "train.max_length", *_MODEL),
    Stage.GENERATOR: ("backend.", "sampling.", "train.replay_routes"),
    Stage.MODEL: (*_MODEL, "sampling.", "train.replay_routes"),
    Stage.TOKEN: (*_SAMPLING, *_ENVIRONMENT),
    Stage.OBSERVATION: (*_ENVIRONMENT, "sampling.max_new_tokens", "seed"),
    Stage.REWARD: _GRADING,
    Stage.UPDATE: _LEARNING,
    Stage.SAMPLES: (*_SAMPLING, *_GRADING, "algorithm.group_size"),
    Stage.SCORE: (*_SAMPLING, *_GRADING, *_ROWS, "train.max_length", "algorithm."),
}
# Of the settings that only say how the work is done, these can still go wrong.
_FALLIBLE = ("backend.", "dataset.judge.", "dataset.reward_timeout")
_ELSEWHERE = {
    Stage.MODEL: "other weights under the same model.name, or a fault of the layout",
    Stage.GENERATOR: "a weight update that did not reach the generator, which then is stale",
    Stage.OBSERVATION: "a tool or an environment whose answers do not repeat, or a timeout",
    Stage.REWARD: "a reward that is random, or that depends on something outside its files",
}


def show_diff(first: Path, second: Path) -> bool:
    """Prints the comparison, and says whether the runs part."""
    a, b = _read(first), _read(second)
    for name, run in (("A", a), ("B", b)):
        console.say(f"{name}: {run.folder} ({run.state}, at step {run.status['step']})")
    found = differences(a, b)
    _show_differences(found, is_known=bool(a.fingerprints and b.fingerprints))
    if not (a.metrics and b.metrics):
        raise UsageError(f"{(b if a.metrics else a).folder} has logged no step to compare.")
    constant = all(run.config.get("train.schedule") == "constant" for run in (a, b))
    idle = ("train.steps", "train.epochs") if constant else ()
    causes = [each for each in found if each.key not in idle and not _is_harmless(each)]
    rounding = [
        each for each in found if each.key == "torch" or has_trait(each.key, Trait.ROUNDING)
    ]
    # Where only what is learned differs, a small gap is that setting's, and should be shown.
    round_alike = not rounding and bool(_matching(causes, _LEARNING))
    try:
        comparison = RunComparison(a, b, round_alike=round_alike)
    except (KeyError, TypeError, IndexError) as error:
        raise UsageError(f"A saved sample or batch of these runs is damaged ({error!r}).") from None
    for divergence in comparison.divergences:
        _show_divergence(divergence, causes, rounding, is_exact=comparison.is_exact)
    if comparison.divergences:
        _show_routing(a, b)
    if not comparison.divergences:
        _show_agreement(comparison, a, b)
    elif all(divergence.held_out for divergence in comparison.divergences) and comparison.steps:
        console.say(
            "\nTheir training batches show no divergence. Those cannot show the last update."
        )
    return bool(comparison.divergences)


def _show_routing(a: Run, b: Run) -> None:
    """Says how often rounding chose other experts, which moves a token by far more than itself."""
    flips = [run.series("train/route_flips").values for run in (a, b)]
    if any(each.any() for each in flips):
        shares = " and ".join(f"{each.max(initial=0):.2%}" for each in flips)
        console.say(
            f"\nTrainer and generator chose other experts for up to {shares} of tokens and layers "
            "(train/route_flips). Between runs, such a near tie changes a token beyond rounding."
        )


def _is_harmless(difference: Difference) -> bool:
    key = difference.key
    return difference.is_inert or (has_trait(key, Trait.LAYOUT) and not key.startswith(_FALLIBLE))


def _read(folder: Path) -> Run:
    folder = folder.expanduser().resolve()
    folder = run_of(folder) or folder
    if folder not in (runs := run_folders(folder)):
        listed = ", ".join(map(str, runs[:4])) + (", ..." if len(runs) > 4 else "")
        raise UsageError(f"{folder} is not one run. Choose among {listed}")
    return read_run(folder)


def _show_differences(found: Sequence[Difference], *, is_known: bool) -> None:
    console.say()
    for kind in ("settings", "data", "code", "versions"):
        own = [each for each in found if each.kind == kind]
        unknown = kind in ("data", "code") and not is_known
        otherwise = " not recorded in both runs" if unknown else " the same"
        console.say(f"{kind.capitalize()}:{'' if own else otherwise}")
        for difference in own:
            console.say(f"  {difference.text}")
            for line in difference.lines:
                console.say(f"    {line}")


def _show_divergence(
    divergence: Divergence,
    found: Sequence[Difference],
    rounding: Sequence[Difference],
    *,
    is_exact: bool,
) -> None:
    who = "On held-out rows, the runs" if divergence.held_out else "The runs"
    console.say(f"\n{who} first part at step {divergence.step}, in {divergence.stage}.")
    for line in divergence.evidence:
        console.say(f"  {line}")
    suspects = _suspects(divergence, found)
    if divergence.like_rounding and not is_exact and not suspects:
        if divergence.stage in (Stage.SAMPLES, Stage.SCORE):
            console.say("Rounding may explain it. logger.samples_per_step=null saves the evidence.")
        else:
            console.say("Rounding explains it.")
        sources = "; ".join(each.text for each in rounding)
        console.say(
            f"Settings that affect rounding: {sources or 'perhaps the threads or the hardware'}."
        )
        return
    if is_exact or not divergence.like_rounding:
        console.say("Rounding does not explain it.")
    else:
        console.say("Rounding could do as much, but the runs differ in more than that.")
    if suspects:
        console.say(f"Likely cause: {'; '.join(each.text for each in suspects)}.")
    else:
        guess = _ELSEWHERE.get(divergence.stage, "the layout, the code or a library's version")
        console.say(f"Likely cause: {guess}.")


def _suspects(divergence: Divergence, found: Sequence[Difference]) -> list[Difference]:
    keys = _SUSPECTS[divergence.stage]
    earlier_updates = divergence.step > (0 if divergence.held_out else 1)
    if earlier_updates and divergence.stage in (Stage.TOKEN, Stage.SAMPLES, Stage.SCORE):
        keys += _LEARNING
    unused = "train" if divergence.held_out else "held_out"
    unrelated = ("dataset.reward",) if divergence.stage is Stage.PROMPTS else ()
    return [
        d for d in _matching(found, keys) if d.key != unused and not d.key.startswith(unrelated)
    ]


def _matching(found: Sequence[Difference], keys: Sequence[str]) -> list[Difference]:
    starts = tuple(key for key in keys if "." in key)
    return [each for each in found if each.key in keys or each.key.startswith(starts)]


def _show_agreement(comparison: RunComparison, a: Run, b: Run) -> None:
    steps = f"in the {comparison.steps} steps that both have" if comparison.steps else "as scored"
    compared = ["rows"] if all((run.folder / BATCHES).exists() for run in (a, b)) else []
    compared += [f"{comparison.samples} saved samples"] if comparison.samples else []
    console.say(f"\nThe runs do not part {steps}. Compared: {', '.join([*compared, 'metrics'])}.")
    if comparison.is_exact:
        console.say("All are the same in every bit.")
        return
    _, ours, theirs = a.series("train/loss").beside(b.series("train/loss"))
    gaps = {"Log-probabilities": comparison.largest_gap} if comparison.samples else {}
    for name, gap in (gaps | {"Losses": np.nanmax(abs(ours - theirs), initial=0)}).items():
        size = f"differ by up to {gap:.1e}, which rounding can explain" if gap else "are equal"
        console.say(f"{name} {size}.")
    console.say(f"A gap counts from {comparison.tolerance(comparison.steps):g}.")
