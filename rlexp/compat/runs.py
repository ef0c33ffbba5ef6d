"""Planning and running as released, where `train.steps=0` makes each function serve evaluation."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rlexp.algorithms.distill import DistillConfig
from rlexp.algorithms.dpo import DpoConfig
from rlexp.algorithms.grpo import GrpoConfig
from rlexp.algorithms.reference_cache import ReferenceCache
from rlexp.checkpoints.folder import Checkpoint
from rlexp.cli.members import Member
from rlexp.compat.algorithms import Dpo, Grpo, Sft
from rlexp.compat.losses import DpoLoss
from rlexp.compat.protocols import Algorithm, Policy
from rlexp.compat.rollouts import Sampler
from rlexp.config.schema import Config
from rlexp.data.corpus import Corpus
from rlexp.errors import UsageError
from rlexp.rewards.grader import start_grader
from rlexp.run.interrupts import deferred_stops
from rlexp.run.plan import Plan, plan_evaluation, plan_training
from rlexp.run.preflight import Job, plan_job, plan_sweep
from rlexp.run.texts import read_evaluation_rows, read_training_rows, reward_recipe
from rlexp.tracking.folder import REFERENCE


def read_texts(config: Config) -> Corpus:
    return read_training_rows(config) if config.train.steps else read_evaluation_rows(config)


def make_plan(config: Config, corpus: Corpus, start: Checkpoint | None = None) -> Plan:
    if config.train.steps:
        return plan_training(config, corpus, start=start)
    return plan_evaluation(config, corpus)


@contextmanager
def deferred_interrupts(*, enabled: bool) -> Iterator[threading.Event]:
    with deferred_stops(enabled=enabled) as stops, stops.abandonable(lambda: True):
        yield stops.asked


def check_jobs(jobs: Sequence[Job]) -> None:
    with plan_sweep(jobs):
        pass


def run_job(config: Config, path: Path, name: str, group: str | None = None) -> None:
    plan_job(Job(name, config, path)).execute(path, name, group)


def run_member(job: Job, number: int, count: int) -> None:
    Member(job, job.folder.resolve().parent, number, count).run()


@contextmanager
def start_algorithm(plan: Plan, policy: Policy, path: Path) -> Iterator[Algorithm]:
    config, settings = plan.config, plan.config.algorithm
    if isinstance(settings, DistillConfig) or plan.reward_models:
        raise UsageError("algorithm=distill and reward models need rlexp.train.")
    if isinstance(settings, GrpoConfig):
        with start_grader(reward_recipe(config), config.train.steps) as grader:
            sampler = Sampler(config, plan.policy.reader.chat, policy, grader)
            yield Grpo(config, settings, plan.dataset, policy, sampler)
    elif isinstance(settings, DpoConfig):
        dpo = Dpo(DpoLoss(settings), plan.dataset, policy, ReferenceCache(path / REFERENCE))
        dpo.score_reference(range(plan.first_step, config.train.steps + 1))
        yield dpo
    else:
        yield Sft(plan.dataset, policy)
