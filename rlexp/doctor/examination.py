"""Starts a run's ranks, and puts them through the checks."""

from collections.abc import Iterator
from dataclasses import replace

import psutil

from rlexp import console
from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.config.schema import Config
from rlexp.doctor import probes
from rlexp.doctor.check import Check
from rlexp.doctor.generation import RATES, GeneratorChecks
from rlexp.doctor.ranks import check_base, check_environment, check_replicas, check_tie
from rlexp.doctor.stock import Stock
from rlexp.doctor.tokens import check_tokens
from rlexp.doctor.training import StockComparison
from rlexp.doctor.worker import InspectedWorker
from rlexp.errors import UsageError
from rlexp.modeling.loading import skeleton
from rlexp.modeling.lora.adapter import block_of
from rlexp.modeling.source import fetch_weights
from rlexp.plan.generator import generator_dtype
from rlexp.plan.memory.checks import estimate_run
from rlexp.plan.memory.summary import show_layout
from rlexp.plan.planner import Plan, plan_training
from rlexp.plan.rows import read_training_rows
from rlexp.rollouts.mismatch import error_threshold
from rlexp.run.start import check_vllm
from rlexp.runtime.clients import Clients, start_clients

_FEW_LAYERS = 4
_TRIAL_B_SIZE = 0.1


def show_checks(config: Config, layers: int | None) -> bool:
    """Prints each check as it ends. Returns whether all passed."""
    if config.only_evaluates:
        raise UsageError("The doctor examines a training run, so train.steps cannot be 0.")
    check_vllm(config)
    plan, checks = plan_training(config, read_training_rows(config)), []
    if plan.origin:
        raise UsageError(
            f"model.name={config.model.name} is a run or a checkpoint. The doctor needs a model "
            "that transformers can load, so `rlexp export` it."
        )
    console.say(f"Examining {config.model.name}, in {plan.policy.spec.dtype}")
    show_layout(config, plan.policy.spec, plan.placement, estimate_run(plan))
    for note in plan.notes:
        console.warn(note)
    if config.resume:
        console.warn(
            "These are that run's settings, on its starting weights. For the trained ones, "
            "`rlexp export` them and give the folder as model.name."
        )
    for check in examine(plan, layers):
        console.say(str(check))
        checks.append(check)
    if failed := [check for check in checks if not check.passed]:
        first = f"Start with {failed[0].name}: {failed[0].cause}"
        console.say(f"{len(failed)} of {len(checks)} checks failed. {first}")
    else:
        console.say(f"All {len(checks)} checks passed.")
    return not failed


def examine(
    plan: Plan, layers: int | None = None, worker: type[InspectedWorker] = InspectedWorker
) -> Iterator[Check]:
    """Yields the checks in an order in which a cause comes before what follows from it."""
    if adapter := plan.policy.spec.adapter:  # While B is zero, a wrong adapter changes nothing.
        policy = replace(plan.policy.spec, adapter=replace(adapter, b_size=_TRIAL_B_SIZE))
        plan = replace(plan, policy=replace(plan.policy, spec=policy))
    forward_layers, backward_layers = _depths(plan, layers)
    yield from check_tokens(plan)
    fetch_weights(plan.policy.source.name, plan.policy.source.revision)
    train = replace(plan.config.train, max_skipped_updates=len(RATES))  # a check reports them
    spec = replace(plan.worker_spec, reference=None, train=train)
    generator = plan.generator_spec
    if generator:
        longest = max(len(each.prompt) for each in probes.requests(plan)) + probes.NEW_TOKENS
        generator = replace(generator, max_length=max(generator.max_length, longest))
    placement = replace(plan.placement, reward_devices=None)
    with start_clients(spec, placement, generator, worker) as clients:
        yield check_environment(clients, plan.policy.spec.dtype)
        yield check_tie(clients, "after loading")
        forward = backward = _comparison(plan, clients, forward_layers)
        yield (logprobs := forward.check_logprobs())
        if backward_layers != forward_layers:
            backward = _comparison(plan, clients, backward_layers)
        yield from backward.check_gradients(forward_agrees=logprobs.passed)
        clients.workers.run(lambda worker: worker.shorten(None))
        yield from _check_generation(plan, clients, None if forward_layers else forward.stock)
        yield check_tie(clients, "after an update")
        yield check_replicas(clients)
        if adapter:
            yield check_base(clients)


def _comparison(
    plan: Plan, clients: Clients[InspectedWorker], layers: int | None
) -> StockComparison:
    clients.workers.run(lambda worker: worker.shorten(layers), "load")
    stock = Stock(plan.policy, tied=clients.tying.tied, layers=layers)
    objective, dtype = CrossEntropyLoss(probes.distribution(plan)), plan.policy.spec.dtype
    return StockComparison(clients, stock, probes.examples(plan), objective, dtype, layers)


def _check_generation(
    plan: Plan, clients: Clients[InspectedWorker], stock: Stock | None
) -> Iterator[Check]:
    config, dtype = plan.config, plan.policy.spec.dtype
    cut = {"top_p": config.sampling.top_p, "top_k": config.sampling.top_k}
    distribution = replace(probes.distribution(plan), **cut)  # type: ignore[arg-type]
    checks = GeneratorChecks(clients, stock, probes.requests(plan), distribution)
    thresholds = error_threshold(dtype), error_threshold(dtype, generator_dtype(config, dtype))
    own, generator = (1, 1) if plan.policy.spec.exact else thresholds
    if clients.workers.run(lambda worker: worker.trainer.model.routers.layers):
        yield from checks.check_routes(in_16_bits=plan.in_16_bits)
    yield checks.check_decoding(own)
    yield from checks.check_generator(generator)
    if plan.environment:
        yield checks.check_later_turns(generator)


def _depths(plan: Plan, asked: int | None) -> tuple[int | None, int | None]:
    """Returns how many layers stock gets for log-probabilities and for gradients. None is all."""
    model, stages = plan.policy.source.config, plan.config.parallelism.pp_size
    depth, least = model.get_text_config().num_hidden_layers, stages
    if adapter := plan.policy.spec.adapter:  # Some layer that is kept must have a gradient.
        least = max(least, 1 + min(block_of(name) or 0 for name in adapter.layers))
    if asked is not None and not least <= asked <= depth:
        raise UsageError(f"--layers can be {least} to {depth} for this model and these settings.")
    copies = (
        psutil.virtual_memory().available / 4 / skeleton(plan.policy.spec, model).num_parameters()
    )
    if plan.placement.device == "cpu" and not plan.placement.address:
        # These are the ranks' weights, gradients and optimizer.
        copies -= (1 if plan.policy.spec.adapter else 4) + plan.policy.spec.exact
    few = asked or min(depth, max(_FEW_LAYERS, least))
    needed = 3 if plan.policy.spec.dtype == "float32" else 5  # rounded weights, and their gradients
    return None if copies > 1.5 else few, asked or (None if copies > needed else few)
