"""Reads a run's dataset in the form that its algorithm needs. It loads no torch and no model."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlexp.algorithms.base import algorithm_of
from rlexp.checkpoints.folder import START_MODEL, run_of
from rlexp.config.checks import check_has_reward
from rlexp.config.keys import flatten, has_trait
from rlexp.config.limits import check_evaluation_size
from rlexp.config.mix import benchmarks_of, is_graded, sources_of
from rlexp.config.schema import Config, Trait
from rlexp.datasets.corpus import (
    Corpus,
    as_benchmark,
    has_own_held_out,
    held_out_split,
    load_corpus,
    mixed,
    trained_hashes,
    without_trained,
)
from rlexp.datasets.items import Item
from rlexp.datasets.rows import Row
from rlexp.datasets.tools import Tool
from rlexp.errors import UsageError, did_you_mean
from rlexp.plan.environments import tool_schemas, with_tools
from rlexp.plan.evaluation import scores_own_data, trained_prompts
from rlexp.rewards.grader import start_grader
from rlexp.rewards.recipe import Recipe, read_recipe
from rlexp.usercode.functions import NOTHING, Supplied


@dataclass
class SharedRows:
    """The work on rows that jobs with the same `rows_key` have in common."""

    corpus: Corpus | None = None
    encoded: dict[int, Any] = field(default_factory=dict)  # each item's tokens, by its id()


def rows_key(config: Config) -> str:
    """Returns a text that is equal for two jobs which read and tokenise the same rows alike."""
    settings = flatten(asdict(config))
    apart = {"seed", *(key for key in settings if key.startswith("train."))} - {"train.max_length"}
    kept = {k: v for k, v in settings.items() if k not in apart and not has_trait(k, Trait.LAYOUT)}
    return repr((kept, config.only_evaluates))


def read_training_rows(config: Config, supplied: Supplied = NOTHING) -> Corpus:
    parts, tools = _by_source(config, supplied), tool_schemas(config, supplied)
    holds_out = config.eval.every > 0
    corpora = [_read(each, supplied, tools, hold_out=holds_out) for each in parts]
    corpus = _joined(config, corpora, trains=True)
    earlier = trained_prompts(_starting_model(config), config)
    corpus = without_trained(corpus, config.dataset, earlier)
    if not config.eval.benchmarks:
        return corpus
    return _with_benchmarks(corpus, config, supplied, tools, earlier | trained_hashes(corpus.train))


def read_every_row(config: Config, supplied: Supplied = NOTHING) -> Corpus:
    """Reads the rows for `rlexp generate`, which holds none out and needs no reward."""
    parts, tools = _by_source(config, supplied), tool_schemas(config, supplied, needs_reward=False)
    corpora = [_read(each, supplied, tools, hold_out=False) for each in parts]
    return _joined(config, corpora, trains=False)


def read_evaluation_rows(config: Config, supplied: Supplied = NOTHING) -> Corpus:
    """Reads the rows that an evaluation scores.

    With nothing to train on, all rows are scored unless the settings hold some out.
    """
    check_has_reward(config)
    corpora, tools = [], tool_schemas(config, supplied)
    for each in _by_source(config, supplied):
        dataset = each.dataset
        held = bool(has_own_held_out(dataset) or dataset.eval_size or scores_own_data(each))
        corpus = _read(each, supplied, tools, hold_out=held)
        corpora.append(corpus if held else replace(corpus, held_out=corpus.train))
    corpus = replace(_joined(config, corpora, trains=False), leaked=sum(c.leaked for c in corpora))
    trained = trained_prompts(config.model.name, config)
    corpus = without_trained(corpus, config.dataset, trained)
    return _with_benchmarks(corpus, config, supplied, tools, trained)


def reward_recipe(
    config: Config, supplied: Supplied = NOTHING, *, generates: bool = False
) -> Recipe:
    limit, is_needed = (
        config.sampling.max_new_tokens,
        config.algorithm.needs.reward and not generates,
    )
    recipes = {
        source.name: replace(
            read_recipe(source.dataset, limit), is_needed=is_needed
        ).with_functions(supplied)
        for source in sources_of(config.dataset)
    }
    named = {each.judge.key_variable for each in recipes.values() if each.judge}
    if named - {None, *os.environ}:  # It may be the key, so it is not quoted.
        raise UsageError(
            "dataset.judge.key_variable names a variable that is not set. It takes the variable's "
            "name, with no $, and not the key."
        )
    return Recipe.of_mix(recipes) if config.dataset.mix else recipes[""]


def benchmark_recipes(config: Config, supplied: Supplied = NOTHING) -> dict[str, Recipe]:
    benchmarks = benchmarks_of(config).items()
    return {name: reward_recipe(each, supplied) for name, each in benchmarks if is_graded(each)}


def _with_benchmarks(
    corpus: Corpus, config: Config, supplied: Supplied, tools: list[Tool], trained: set[bytes]
) -> Corpus:
    benchmarks, notes = {}, list(corpus.notes)
    for name, own in benchmarks_of(config).items():
        try:
            check_has_reward(own)
            if own.dataset.path and own.dataset.split == "test":  # A folder may have no splits.
                split = held_out_split(own.dataset.path)
                own = replace(own, dataset=replace(own.dataset, split=split))
            (own,) = _by_source(replace(own, eval=replace(own.eval, pass_part=None)), supplied)
            rows = _read(own, supplied, tools, hold_out=has_own_held_out(own.dataset))
        except UsageError as error:
            raise UsageError(f"In the benchmark {name}: {error}") from None
        benchmarks[name] = rows = as_benchmark(name, rows, own.dataset, trained)
        check_evaluation_size(config, len(rows.held_out))
        if rows.skipped.counts:
            notes.append(f"Rows left out of the benchmark {name}: {rows.skipped}.")
        notes += rows.notes
    return replace(corpus, benchmarks=benchmarks, notes=tuple(notes))


def _starting_model(config: Config) -> str:
    """Returns where the run's first weights are.

    A run that began from another's weights has a copy, which outlasts that one's checkpoint.
    """
    run = run_of(Path(config.resume).expanduser().resolve()) if config.resume else None
    return str(run / START_MODEL) if run and (run / START_MODEL).exists() else config.model.name


def _by_source(config: Config, supplied: Supplied) -> list[Config]:
    """Returns a config for each source. It loads the rewards, so that a broken one fails early."""
    configs = [replace(config, dataset=source.dataset) for source in sources_of(config.dataset)]
    graded = configs if is_graded(config) else []
    names = {p.name for each in graded for p in read_recipe(each.dataset, 1).parts}
    if (part := config.eval.pass_part) and part not in names and not config.environment.owner:
        raise UsageError(
            f"eval.pass_part={part} is no part of the reward.{did_you_mean(part, names)}"
        )
    for recipe in dict.fromkeys(reward_recipe(each, supplied) for each in graded):
        with start_grader(recipe.functions_only(), config.train.steps):
            pass
    return configs


def _read(config: Config, supplied: Supplied, tools: list[Tool], *, hold_out: bool) -> Corpus:
    reader, environment = (
        algorithm_of(type(config.algorithm)).row_reader(config),
        config.environment,
    )

    def understand(row: Row) -> Item:
        if not environment.is_used:
            return reader(row)
        item = replace(with_tools(reader(row), tools), is_read_whole=bool(environment.owner))
        return replace(item, unused=()) if environment.agent else item  # It gets every column.

    by_columns = bool(environment.agent) or config.dataset.generate == "blank"
    return load_corpus(
        config.dataset, understand, hold_out=hold_out, supplied=supplied, by_columns=by_columns
    )


def _joined(config: Config, corpora: list[Corpus], *, trains: bool) -> Corpus:
    return (
        mixed(sources_of(config.dataset), corpora, trains=trains)
        if config.dataset.mix
        else corpora[0]
    )
