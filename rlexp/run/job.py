"""Carries out one run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rlexp import console
from rlexp.algorithms.dpo import Dpo
from rlexp.algorithms.grpo import Grpo
from rlexp.algorithms.loop import Algorithm, Policy, train
from rlexp.algorithms.losses import DpoLoss
from rlexp.algorithms.mismatch import error_threshold
from rlexp.algorithms.reference_cache import ReferenceCache
from rlexp.algorithms.sft import Sft
from rlexp.config.schema import Config, DpoConfig, GrpoConfig
from rlexp.modeling.source import fetch_weights
from rlexp.rewards.grader import start_grader
from rlexp.run.generator import generator_dtype
from rlexp.run.overview import show_layout, show_nodes
from rlexp.run.plan import Plan, make_plan
from rlexp.run.texts import read_texts, reward_recipe
from rlexp.runtime.policy import start_policy
from rlexp.tracking.commentary import Commentary
from rlexp.tracking.folder import REFERENCE, open_run_folder
from rlexp.tracking.mismatch_watch import MismatchWatch
from rlexp.tracking.wandb_run import open_wandb


def run_job(config: Config, path: Path, name: str, group: str | None = None) -> None:
    """Trains as `config` says, into the folder `path`. `group` names the sweep, if there is one."""
    settings = asdict(config)
    with open_run_folder(path, settings, name) as folder:
        plan = make_plan(config, read_texts(config))
        dtype = plan.policy.spec.dtype
        threshold = error_threshold(dtype, generator_dtype(config, dtype))
        folder.update_status(
            device=plan.placement.device, dtype=dtype, error_threshold=threshold, rows=plan.rows
        )
        _announce(plan)
        if not config.cluster.address:  # once and with a progress bar, before the ranks all ask
            for model in filter(None, (plan.policy, plan.reference)):
                fetch_weights(model.source.name)

        commentary, watch = Commentary(config.train.steps), MismatchWatch(config, threshold, folder)
        with (
            start_policy(plan.worker_spec, plan.placement, plan.generator_spec) as policy,
            open_wandb(config.logger, settings, path, name, group) as wandb,
            _start_algorithm(plan, policy, path) as algorithm,
        ):
            if policy.team and config.cluster.address:
                show_nodes(policy.team)
            for note in policy.notes:
                console.warn(note)
            for step, log in train(algorithm, config, evaluates=bool(plan.dataset.held_out)):
                samples = log.samples[: config.logger.samples_per_step]
                folder.log(step, log.metrics, samples)
                wandb.log(step, log.metrics, samples)
                commentary.log(step, log.metrics)
                watch.check(step, log.metrics, log.samples)


@contextmanager
def _start_algorithm(plan: Plan, policy: Policy, path: Path) -> Iterator[Algorithm]:
    config, settings = plan.config, plan.config.algorithm
    if isinstance(settings, GrpoConfig):
        with start_grader(reward_recipe(config), config.train.steps) as grader:
            yield Grpo(config, settings, plan.dataset, plan.policy.reader.chat, policy, grader)
    elif isinstance(settings, DpoConfig):
        dpo = Dpo(DpoLoss(settings), plan.dataset, policy, ReferenceCache(path / REFERENCE))
        dpo.score_reference(config.train.steps)
        yield dpo
    else:
        yield Sft(plan.dataset, policy)


def _announce(plan: Plan) -> None:
    console.say(
        f"{plan.config.algorithm.name.upper()} on {plan.config.model.name}, "
        f"in {plan.policy.spec.dtype}: "
        f"{plan.rows['train']:,} training rows, {plan.rows['held_out']:,} held out"
    )
    show_layout(plan.config, plan.policy.source.config, plan.policy.spec, plan.placement)
    for note in plan.notes:
        console.warn(note)
