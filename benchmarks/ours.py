"""rlexp's trials, through the code that a run uses."""

import itertools
import json
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.trial import Meter, Trial
from rlexp.algorithms.loop import StepLog
from rlexp.cli.app import compose_config
from rlexp.run.job import start_algorithm
from rlexp.run.plan import Plan, make_plan
from rlexp.run.texts import read_texts
from rlexp.runtime.policy import start_policy
from rlexp.types import Distribution, Request, Sampling, continuations_of


def train(trial: Trial, meter: Meter) -> None:
    plan, batches = _plan(trial), itertools.count()
    with start_policy(plan.worker_spec, plan.placement, plan.generator_spec) as policy:
        score = policy.score_reference

        def timed_reference(examples: Any, distribution: Distribution) -> Any:
            """DPO scores all its batches first. Each is charged to its step."""
            with meter.timing(next(batches)) as step:
                step.tokens = sum(len(c.ids) for c in continuations_of(examples))
                return score(examples, distribution)

        policy.score_reference = timed_reference
        with start_algorithm(plan, policy, Path(trial.folder)) as algorithm:
            for index in range(trial.steps):
                with meter.timing(index) as step:
                    algorithm.step(index + 1, workloads.LEARNING_RATE, log := StepLog())
                step.tokens += sum(len(sample.completion_ids) for sample in log.samples)
                step.learning = 1 - log.metrics.get("train/flat_groups", 0)


def generate(trial: Trial, meter: Meter) -> None:
    plan = _plan(trial)
    sampling = Sampling(Distribution(), trial.workload.new_tokens, stop_ids=frozenset())
    with start_policy(plan.worker_spec, plan.placement, plan.generator_spec) as policy:
        policy.refit()
        for index in range(trial.steps):
            problems = enumerate(plan.dataset.batch(index + 1))
            requests = [Request(p.ids, (index, i), workloads.GROUP_SIZE) for i, p in problems]
            with meter.timing(index) as step:
                groups = policy.generate(requests, sampling)
            step.tokens = sum(len(completion.ids) for group in groups for completion in group)


def _plan(trial: Trial) -> Plan:
    workload = trial.workload
    settings = {
        "model.name": trial.model,
        "cluster.device": trial.device,
        "dataset.path": trial.rows,
        "dataset.shuffle": False,
        "train.steps": trial.steps,
        "train.batch_size": workload.batch_size,
        "eval.every": 0,
    }
    if trial.device == "cpu":
        settings["train.micro_batch_tokens"] = workload.cpu_budget
    if workload.new_tokens:
        settings["dataset.reward"] = f"{workloads.__file__}:{trial.reward}"
        settings["algorithm.group_size"] = workloads.GROUP_SIZE
        settings["sampling.max_new_tokens"] = workload.new_tokens
    groups = ["dataset=file", f"algorithm={'grpo' if workload.new_tokens else 'dpo'}"]
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    config = compose_config([*groups, *overrides, *trial.overrides])
    return make_plan(config, read_texts(config))
