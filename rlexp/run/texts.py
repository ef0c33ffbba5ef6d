"""Reads a run's dataset in the form that its algorithm needs. It loads no torch and no model."""

from dataclasses import replace

from rlexp.algorithms.base import algorithm_of
from rlexp.config.schema import Config
from rlexp.data.corpus import Corpus, has_own_held_out, load_corpus
from rlexp.rewards.grader import start_grader
from rlexp.rewards.recipe import Recipe, read_recipe
from rlexp.run.evaluation import scores_own_data
from rlexp.user_code import NOTHING, Supplied


def read_training_rows(config: Config, supplied: Supplied = NOTHING) -> Corpus:
    return _read(config, supplied, hold_out=config.eval.every > 0)


def read_evaluation_rows(config: Config, supplied: Supplied = NOTHING) -> Corpus:
    """With nothing to train on, all rows are scored unless the settings hold some out."""
    dataset = config.dataset
    if has_own_held_out(dataset) or dataset.eval_size or scores_own_data(config):
        return _read(config, supplied, hold_out=True)
    corpus = _read(config, supplied, hold_out=False)
    return replace(corpus, held_out=corpus.train)


def reward_recipe(config: Config, supplied: Supplied = NOTHING) -> Recipe:
    return read_recipe(config.dataset, config.sampling.max_new_tokens).with_functions(supplied)


def _read(config: Config, supplied: Supplied, *, hold_out: bool) -> Corpus:
    if config.algorithm.needs.generator:
        with start_grader(reward_recipe(config, supplied), config.train.steps):
            pass  # A reward that does not load must fail before a large dataset is read.
    reader = algorithm_of(type(config.algorithm)).row_reader(config)
    return load_corpus(config.dataset, reader, hold_out=hold_out, supplied=supplied)
