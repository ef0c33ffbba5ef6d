"""Says in sentences which settings are better, and what would settle those that are in doubt."""

import math
import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean

from rlexp.report.comparisons import Comparison
from rlexp.report.findings import seed_of
from rlexp.report.runs import Run
from rlexp.report.statistics import Estimate
from rlexp.tracking.sweep_record import SweepRecord, sweep_around

_MOST_RIVALS = 3  # of the best value, in sentences. The drawing and the table have all.
_MOST_SEEDS = 50
_PROMPT_FACTORS = (1.5, 2, 3, 5, 10, 20)


def answers(comparisons: Sequence[Comparison], runs: Sequence[Run]) -> list[str]:
    """Returns a paragraph for each swept key. Layouts have verdicts of their own."""
    by_key: dict[tuple[int, str], list[Comparison]] = {}
    for each in (each for each in comparisons if not each.is_of_layouts):
        by_key.setdefault((each.group, each.key), []).append(each.best_first())
    return [" ".join(_answer(own, runs)) for own in by_key.values()]


def method(comparisons: Sequence[Comparison]) -> str:
    """Says what the intervals count."""
    count, estimates = len(comparisons), [each.difference for each in comparisons]
    metrics = " or ".join(dict.fromkeys(each.metric for each in comparisons))
    together = f", and hold for all {count:,} comparisons together" if count > 1 else ""
    text = f"Differences are in final {metrics}. Intervals are 95%{together}."
    if prompts := max(each.prompts for each in estimates):
        text += f" Runs are paired on {prompts:,} held-out prompts."
    if not all(each.prompts for each in estimates):
        text += " Some runs have no scores by prompt, so they are paired by seed alone."
    if any(not each.counts_seeds for each in estimates):
        text += " With one seed, they cover the prompts' noise, and training's own is not counted."
    return text


def interval(found: Estimate, sign: int = 1) -> str:
    """Returns "0.10, from 0.03 to 0.18", with digits enough to tell the ends from 0."""
    value, margin = sign * found.value, found.margin
    if not math.isfinite(margin):
        return f"{value:.3g}, with no interval"
    ends = value - margin, value + margin
    scale = min(filter(None, (margin / 2, *map(abs, ends))), default=1)
    digits = min(max(2, -math.floor(math.log10(scale))), 9)
    return f"{value:z.{digits}f}, from {ends[0]:z.{digits}f} to {ends[1]:z.{digits}f}"


def _answer(own: Sequence[Comparison], runs: Sequence[Run]) -> Iterator[str]:
    overall, first = [each for each in own if not each.given], own[0]
    yield f"{f'Group {first.group}, ' * bool(first.group)}{first.key}:"
    leads: dict[str, list[float]] = {}
    for each in overall:
        leads.setdefault(each.a, []).append(each.lead)
        leads.setdefault(each.b, []).append(-each.lead)
    best = max(leads, key=lambda value: fmean(leads[value]))
    rivals = sorted((e for e in overall if best in (e.a, e.b)), key=lambda each: each.lead)
    yield from map(_sentence, rivals[:_MOST_RIVALS])
    if rest := rivals[_MOST_RIVALS:]:
        beaten = sum(each.verdict == "a" for each in rest)
        yield f"Of the other {len(rest)} values, it beats {beaten}."
    given = [each for each in own if each.given and best in (each.a, each.b)]
    shown = {(each.a, each.b) for each in overall if each.verdict == "a"}
    news = [each for each in given if each.verdict == "a" and (each.a, each.b) not in shown]
    news.sort(key=lambda each: -each.lead)
    yield from (f"At {each.given}, {_sentence(each)}" for each in news[:_MOST_RIVALS])
    if given and not any(each.verdict == "a" for each in (*given, *rivals)):
        yield "Nor do they differ clearly at any one setting of the other keys."
    if doubted := [each for each in rivals if each.verdict != "a"]:
        yield _advice(doubted[0], runs, names=len(rivals) > 1)


def _sentence(each: Comparison) -> str:
    figures = interval(each.difference, 1 if each.difference.value >= 0 else -1)
    if each.verdict == "a":
        return f"{each.a} beats {each.b} by {figures}."
    return f"{each.a} cannot be told from {each.b}: its lead is {figures}."


def _advice(each: Comparison, runs: Sequence[Run], *, names: bool) -> str:
    """Says how large a sweep would tell, if the difference is as large as it now seems."""
    found, which = each.difference, f" {each.a} from {each.b}" * names
    if not found.counts_seeds and not runs[0].only_evaluates:
        ways = ["training's noise needs 3 seeds", *_more_prompts(found, 1)]
        return f"To tell{which}, {', and at least '.join(ways)}.{_command(runs, 2)}"
    counts = (
        range(found.seeds + 1, _MOST_SEEDS + 1) if found.of_seeds or found.borrowed else range(0)
    )
    seeds = next((n for n in counts if found.with_more(n, 1).would_tell), None)
    ways = _more_prompts(found, found.seeds)
    if seeds:
        ways.insert(0, f"{seeds - found.seeds} more seed{'s' * (seeds - found.seeds > 1)}")
    elif not ways:
        seeds = next((n for n in counts if _more_prompts(found, n, 10)), None)
        both = _more_prompts(found, seeds) if seeds else []
        ways = [f"{seeds - found.seeds} more seeds with {text}" for text in both if seeds]
    if not ways:
        return f"To tell{which} would take over {_MOST_SEEDS} seeds, or far more prompts."
    command = _command(runs, seeds - found.seeds) if seeds else ""
    return f"To tell{which} would take about {', or '.join(ways)}.{command}"


def _more_prompts(found: Estimate, seeds: int, most: float = math.inf) -> list[str]:
    factors = (f for f in _PROMPT_FACTORS if f <= most and found.with_more(seeds, f).would_tell)
    if not (factor := next(factors, None)):
        return []
    if found.prompts:
        return [f"{math.ceil(found.prompts * factor):,} held-out prompts"]
    return [f"{factor:g} times the held-out prompts"]


def _command(runs: Sequence[Run], more: int) -> str:
    sweeps = {sweep_around(run.folder) for run in runs}
    if len(sweeps) > 1 or not (sweep := sweeps.pop()) or SweepRecord.read(sweep).search:
        return ""
    last = max(seed_of(run) or 0 for run in runs)
    seeds = ",".join(map(str, range(last + 1, last + 1 + more)))
    seeds = seeds if more < 6 else f"'range({last + 1},{last + 1 + more})'"
    unpruned = " eval.prune=false" * any(run.config.get("eval.prune") for run in runs)
    return f" Add the seeds with: rlexp -m resume={shlex.quote(str(sweep))} seed={seeds}{unpruned}"
