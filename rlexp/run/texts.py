"""Reads a run's dataset in the form that its algorithm needs. It loads no torch and no model."""

from functools import partial

from rlexp.config.schema import Config, DpoConfig, SftConfig
from rlexp.data.corpus import Corpus, load_corpus
from rlexp.data.forms import Forms, Item
from rlexp.data.rows import Row
from rlexp.rewards.grader import start_grader
from rlexp.rewards.recipe import Recipe, read_recipe


def read_texts(config: Config) -> Corpus:
    forms = Forms(config.dataset)
    load = partial(load_corpus, config.dataset, hold_out=config.eval.every > 0)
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
