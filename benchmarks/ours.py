"""rlexp's trials, through the code that a run uses."""

import itertools
import json
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.trial import Meter, Trial
from rlexp.batching.batch import Batch
from rlexp.plan.compose import compose_config
from rlexp.plan.planner import Plan, plan_training
from rlexp.plan.rows import read_training_rows
from rlexp.run.job import open_algorithm
from rlexp.runtime.clients import Clients, start_clients
from rlexp.runtime.worker import TrainerWorker
from rlexp.tracking.step_log import StepLog
from rlexp.types import Distribution, Request, Sampling


def train(trial: Trial, meter: Meter) -> None:
    plan = _plan(trial)
    with _start(plan) as clients:
        if plan.reference:
            _time_reference(clients, meter)
        with open_algorithm(plan, clients, Path(trial.folder)) as algorithm:
            for index in range(trial.steps):
                with meter.timing(index) as step:
                    algorithm.step(index + 1, workloads.LEARNING_RATE, log := StepLog())
                step.tokens += sum(len(sample.completion_ids) for sample in log.samples)
                if trial.workload.algorithm == "sft":
                    examples = (e for row in plan.dataset.batch(index + 1) for e in row.examples)
                    step.tokens = sum(sum(e.continuations[0].mask) for e in examples)
                if trial.workload.algorithm == "kto":
                    replies = (row.policy.continuations[0] for row in plan.dataset.batch(index + 1))
                    step.tokens = sum(len(reply.ids) for reply in replies)
                step.learning = 1 - log.metrics.get("train/flat_groups", 0)


def generate(trial: Trial, meter: Meter) -> None:
    plan = _plan(trial)
    stops = frozenset([plan.policy.source.tokenizer.eos_token_id] if trial.workload.uneven else [])
    sampling = Sampling(Distribution(), trial.workload.new_tokens, stops)
    with _start(plan) as clients:
        clients.weight_sync.push()
        for index in range(trial.steps):
            problems = enumerate(plan.dataset.batch(index + 1))
            requests = [Request(p.ids, (index, i), workloads.GROUP_SIZE) for i, p in problems]
            with meter.timing(index) as step:
                batch = clients.generator.generate(requests, sampling)
            step.tokens = len(batch.ids)


def _time_reference(clients: Clients, meter: Meter) -> None:
    """DPO and KTO score all their batches first. Each is charged to its step."""
    score, batches = clients.reference.logprobs, itertools.count()

    def timed(batch: Batch, distribution: Distribution) -> np.ndarray:
        with meter.timing(next(batches)) as step:
            step.tokens = len(batch.ids)
            return score(batch, distribution)

    clients.reference.logprobs = timed


def _start(plan: Plan) -> AbstractContextManager[Clients]:
    return start_clients(plan.worker_spec, plan.placement, plan.generator_spec, TrainerWorker)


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
    if workload.new_tokens:
        settings["dataset.reward"] = f"{workloads.__file__}:never_flat"
        settings["algorithm.group_size"] = workloads.GROUP_SIZE
        settings["sampling.max_new_tokens"] = workload.new_tokens
    groups = ["dataset=file", f"algorithm={workload.algorithm}"]
    if workload.pictures:
        groups.append("model=smolvlm_256m")
    if workload.max_turns:
        groups.append("environment=lookup")
        settings["dataset.generate"] = None
        settings["model.chat_template"] = str(workloads.tool_template())
        settings["environment.max_turns"] = workload.max_turns
    if workload.lora:
        groups.append("adapter=lora")
        settings |= {"adapter.rank": workloads.LORA_RANK, "adapter.alpha": workloads.LORA_ALPHA}
        settings["model.quantize"] = "nf4" if workload.four_bit else None
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    config = compose_config([*groups, *overrides, *trial.overrides])
    return plan_training(config, read_training_rows(config))
