"""Refuses settings that are each valid, but contradict one another."""

import re

from rlexp.config.limits import check_layout, check_limits
from rlexp.config.mix import benchmarks_of, is_graded, sources_of
from rlexp.config.schema import Config, JudgeConfig
from rlexp.errors import UsageError
from rlexp.files.redaction import secret_values


def check_config(config: Config) -> None:
    check_limits(config)
    for source in sources_of(config.dataset):
        _check_encoding(source.dataset.encoding or "utf-8")
    check_layout(config.parallelism)
    if config.train.epochs and not config.train.steps:
        raise UsageError("train.steps=0 only scores the model, so train.epochs must be null.")
    config.algorithm.check()
    _check_batches(config)
    _check_staleness(config)
    _check_quantize(config)
    _check_environment(config)
    for benchmark in benchmarks_of(config).values():
        _check_judge(benchmark.dataset.judge)
    if config.train.steps:
        _check_selection(config)
    if config.algorithm.needs.generator:
        _check_sampling(config)
        _check_reward(config)
    if config.numerics == "exact":
        _check_exact(config)


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise UsageError(f"dataset.encoding={name} is no encoding. Try cp1252 or gbk.") from None


def _check_batches(config: Config) -> None:
    count, rows = config.train.minibatches, config.train.batch_size
    if count > 1 and not config.algorithm.needs.minibatches:
        raise UsageError(
            f"train.minibatches does not apply to algorithm={config.algorithm.name}, which makes "
            "one update from each batch. Lower train.batch_size instead."
        )
    if rows < (least := config.algorithm.needs.least_rows) and not config.only_evaluates:
        raise UsageError(
            f"algorithm={config.algorithm.name} compares the rows of a batch. Raise "
            f"train.batch_size to {least} or more."
        )
    if count > rows:
        raise UsageError(
            f"train.minibatches={count} is more than the {rows} groups of a step "
            "(train.batch_size). Each mini-batch needs at least one."
        )


def _check_staleness(config: Config) -> None:
    if config.train.staleness and not config.algorithm.needs.staleness:
        raise UsageError(
            f"train.staleness does not apply to algorithm={config.algorithm.name}, which samples "
            "no rollouts ahead of its steps. Set it to 0."
        )


def _check_quantize(config: Config) -> None:
    has_frozen = config.adapter.name != "none" or config.algorithm.needs.reference
    if config.model.quantize and not (has_frozen or config.only_evaluates):
        raise UsageError(
            "model.quantize=nf4 holds frozen weights in 4 bits, and this run trains them all. "
            "Add adapter=lora."
        )


def _check_environment(config: Config) -> None:
    environment = config.environment
    if environment.factory and environment.dialogue:
        raise UsageError(
            "An episode has one class: environment.factory or environment.dialogue. "
            "environment.tools can go with either."
        )
    if environment.agent and (environment.tools or environment.has_class):
        raise UsageError(
            "An agent has its own tools and loop, so environment.agent goes with none of "
            "environment.tools, factory and dialogue. For the task lookup, set dataset=lookup."
        )
    if environment.is_used and not config.algorithm.needs.generator:
        raise UsageError(
            f"algorithm={config.algorithm.name} samples nothing, so it has no use for an "
            "environment. Set environment=none."
        )


def _check_selection(config: Config) -> None:
    if (keys := keys_using_scores(config)) and not config.eval.every:
        raise UsageError(f"{keys[0]} goes by held-out scores, and eval.every=0 turns those off.")
    if config.checkpoint.keep_best and not config.checkpoint.every:
        raise UsageError("checkpoint.keep_best keeps nothing, as checkpoint.every=0 saves nothing.")
    if config.eval.prune and not config.checkpoint.every:
        raise UsageError(
            "eval.prune pauses jobs at checkpoints, and checkpoint.every=0 saves none."
        )


def keys_using_scores(config: Config) -> list[str]:
    """Returns the chosen settings that do nothing without an evaluation."""
    names = ("patience", "metric", "prune", "benchmarks")
    chosen = [f"eval.{name}" for name in names if getattr(config.eval, name)]
    return ["checkpoint.keep_best", *chosen] if config.checkpoint.keep_best else chosen


def _check_sampling(config: Config) -> None:
    if config.eval.samples > 1 and not config.eval.temperature:
        raise UsageError(
            f"eval.samples={config.eval.samples} would all be the same at eval.temperature=0. "
            "Raise that, for example to 1."
        )
    total, new = config.train.max_length, config.sampling.max_new_tokens
    if total is not None and new >= total:
        raise UsageError(
            f"sampling.max_new_tokens={new} leaves no room for a prompt in "
            f"train.max_length={total}. Lower the first or raise the second."
        )


def check_has_reward(config: Config) -> None:
    has_reward = all(source.dataset.reward for source in sources_of(config.dataset))
    if config.algorithm.needs.reward and not (has_reward or config.environment.owner):
        name = config.algorithm.name
        raise UsageError(f"algorithm={name} needs a reward, and dataset.reward is null.")


def _check_reward(config: Config) -> None:
    algorithm = config.algorithm
    if not config.only_evaluates:  # That may be `rlexp generate`, which needs none.
        check_has_reward(config)
    for source in sources_of(config.dataset):
        _check_judge(source.dataset.judge)
    for key in () if is_graded(config) else ("custom_advantages", "overlong_buffer"):
        if getattr(algorithm, key, None):
            raise UsageError(f"algorithm.{key} works on rewards, and dataset.reward is null.")
    is_alone = config.train.batch_size * (algorithm.needs.group_size or 1) == 1
    if is_alone and is_graded(config) and getattr(algorithm, "reward_coef", None):
        raise UsageError(
            "A step has one completion, whose reward has no other to be compared with. Raise "
            "algorithm.group_size or train.batch_size, or set algorithm.reward_coef=0."
        )


def _check_judge(judge: JudgeConfig) -> None:
    """Refuses a judge's settings that hold a key. Its messages quote no value, for that reason."""
    if judge.url and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", judge.url):
        raise UsageError(
            "dataset.judge.url must be like http://HOST:PORT/v1, with no password or query. A run "
            "stores its settings, so a key belongs in the variable dataset.judge.key_variable."
        )
    if judge.key_variable and not judge.key_variable.isidentifier():
        raise UsageError("dataset.judge.key_variable takes a variable's name, and not the key.")
    arguments = judge.request_args or {}
    if "extra_headers" in arguments or any(secret_values(arguments)):
        raise UsageError(
            "dataset.judge.request_args holds a key or headers, and is only the request's body. "
            "A key belongs in the variable dataset.judge.key_variable."
        )


def _check_exact(config: Config) -> None:
    vllm = config.algorithm.needs.generator and config.backend.name == "vllm"
    obstacles = {
        "vLLM has kernels of its own. Set backend=torch": vllm,
        "It trains no vision tower. Set model.freeze_vision=true": not config.model.freeze_vision,
        "It compiles kernels of its own. Set train.compile=false": config.train.compile,
    }
    if reason := next((reason for reason, found in obstacles.items() if found), None):
        raise UsageError(f"numerics=exact does not cover this run. {reason}, or numerics=fast.")
