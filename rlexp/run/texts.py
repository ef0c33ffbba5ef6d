"""Reads a run's dataset in the form that its algorithm needs. It loads no torch and no model."""

from dataclasses import replace
from functools import partial

from rlexp.config.schema import Config, DpoConfig, SftConfig
from rlexp.data.corpus import Corpus, load_corpus
from rlexp.data.forms import Forms, Item
from rlexp.data.rows import Row
from rlexp.rewards.grader import start_grader
from rlexp.rewards.recipe import Recipe, read_recipe
from rlexp.run.evaluation import scores_own_data


def read_texts(config: Config) -> Corpus:
    if config.train.steps:
        return _read(config, hold_out=config.eval.every > 0)
    # With nothing to train on, all rows are scored unless some are held out.
    dataset = config.dataset
    if dataset.eval_path or dataset.eval_split or dataset.eval_size or scores_own_data(config):
        return _read(config, hold_out=True)
    corpus = _read(config, hold_out=False)
    return replace(corpus, held_out=corpus.train)


def _read(config: Config, *, hold_out: bool) -> Corpus:
    forms = Forms(config.dataset)
    load = partial(load_corpus, config.dataset, hold_out=hold_out)
    if isinstance(config.algorithm, DpoConfig):
        return load(forms.pair)
    if isinstance(config.algorithm, SftConfig):
        return load(forms.demonstration)

    recipe = reward_recipe(config)
    needs_answer = recipe.needs_answer

    def problem(row: Row) -> Item:
        item = forms.problem(row, needs_answer=needs_answer)
        recipe.check_answer(item)
        return item

    with start_grader(recipe, config.train.steps):  # a reward file that does not load fails here
        return load(problem)


def reward_recipe(config: Config) -> Recipe:
    return read_recipe(config.dataset, config.sampling.max_new_tokens)
