"""`rlexp serve`: a model, run or checkpoint behind the endpoint that agents are trained on."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.agents.calls import Responder, Rules
from rlexp.config.parse import with_settings
from rlexp.config.schema import Config
from rlexp.datasets.corpus import Corpus, Tally
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.endpoint.requests import ChatRequest, unsupported
from rlexp.endpoint.server import ANY_KEY, Endpoint, Line
from rlexp.episodes.sampler import Sampler, result_of
from rlexp.plan.evaluation import saved_checkpoint
from rlexp.plan.python_inputs import Inputs, with_inputs
from rlexp.plan.resolve import LoadedConfig, choices_of
from rlexp.process.imports import paused_gc
from rlexp.rollouts.collector import RolloutCollector
from rlexp.run.start import check_vllm
from rlexp.types import Sampling

if TYPE_CHECKING:
    from rlexp.plan.planner import Plan

KEY_VARIABLE = "RLEXP_API_KEY"
_NEW_TOKENS = 4096  # in a reply, where neither its request nor the settings say
_OF_THE_DISTRIBUTION = ("temperature", "top_p", "top_k")
_HINTS = ("reasoning_effort", "verbosity")  # Frameworks send these unasked, for OpenAI's models.
_COLDEST = 1e-4  # A lower temperature would overflow the logits, and is taken as 0.


def serve(loaded: LoadedConfig, port: int) -> None:
    """Answers requests until it is stopped."""
    config, _ = with_inputs(loaded, Inputs(), evaluates=True)
    is_limited = (choices := choices_of(loaded)) and "sampling.max_new_tokens" in choices.keys
    limit = config.sampling.max_new_tokens if is_limited else _NEW_TOKENS
    check_vllm(config)
    # The port is taken first, so that a busy one is reported before the model loads.
    with closing(Endpoint(config.model.name, port)) as endpoint:
        line = endpoint.open(os.environ.get(KEY_VARIABLE) or ANY_KEY)
        with paused_gc():
            from rlexp.run.job import start_ranks

        plan = _plan(config, style := _style(config))
        with start_ranks(plan) as clients:
            if plan.weights:
                clients.trainer.restore(plan.weights, optimizer=False)
                plan.weights.release()
            clients.weight_sync.push()
            reader, warnings = plan.policy.reader, console.Warnings()
            collector = RolloutCollector(config, reader.chat, clients.generator, None)
            usual = replace(collector.sampling(config.sampling.temperature), max_new_tokens=limit)
            rules = Rules(reader, style, partial(_as_asked, usual, warnings), None, warnings)
            served = plan.weights.path if plan.weights else config.model.name
            key = f"the key in {KEY_VARIABLE}" if line.key else "any key"
            console.say(f"Serving {served} at {endpoint.url}, for {key}. Ctrl-C stops it.")
            clients.generator.play([((config.seed,), partial(_answer, line, rules))], usual)


def _style(config: Config) -> Prompt:
    """Returns how prompts are rendered, which for a saved run is as in its training."""
    saved = saved_checkpoint(config.model.name)
    trained: Mapping[str, Any] = saved.manifest.config["dataset"] if saved else {}
    kwargs = config.dataset.chat_template_kwargs or trained.get("chat_template_kwargs")
    is_plain = not (config.dataset.chat_template and trained.get("chat_template", True))
    return Prompt([{"role": "user", "content": "Hi"}], template_kwargs=kwargs, plain=is_plain)


def _plan(config: Config, style: Prompt) -> Plan:
    from rlexp.plan.planner import plan_evaluation

    # A request's limit is fitted to the context when it comes.
    config = with_settings(config, {"sampling.max_new_tokens": 1, "dataset.reward": None})
    corpus = Corpus([Item(Row({}, "a request", 1), style)], [], Tally(), 0)
    plan = plan_evaluation(config, corpus, generates=True, serves=True)
    for note in plan.notes:
        console.warn(note)
    return plan


async def _answer(line: Line, rules: Rules, sampler: Sampler) -> None:
    sampler.give_way()
    responder = Responder(rules, sampler)
    while (exchanges := await result_of(line.take(None))) is not None:
        responder.accept(exchanges)


def _as_asked(usual: Sampling, warnings: console.Warnings, request: ChatRequest) -> Sampling:
    """Follows the request, since nothing is trained on its reply."""
    asked = dict(request.settings)
    for name in asked.keys() - {*_OF_THE_DISTRIBUTION}:
        if name not in _HINTS:
            unsupported(name, f"sampling takes only {', '.join(_OF_THE_DISTRIBUTION)}")
        warnings.once(f"A request sets {name}, which has no effect here.")
        del asked[name]
    if asked.get("top_k", 1) < 1:  # So vLLM's clients turn it off.
        asked["top_k"] = None
    distribution = replace(usual.distribution, **asked)
    if distribution.temperature < _COLDEST:
        distribution = replace(distribution.untruncated, temperature=0)
    limit = request.max_tokens or usual.max_new_tokens
    return replace(usual, distribution=distribution, max_new_tokens=limit)
