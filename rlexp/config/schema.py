"""The type, range and traits of each setting. An algorithm's own are in its module.

Defaults and explanations are in conf/. A field with a default here is newer than some stored runs,
and that default is what they had.
"""

import operator
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, GetCoreSchemaHandler, GetPydanticSchema, with_config

from rlexp.config.algorithms import settings_types

Count = Annotated[int, Field(gt=0)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Proportion = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=1_000_000)]
Name = Annotated[str, Field(min_length=1)]

DEFAULT_PASS_TOKENS = 2048  # the most that train.micro_batch_tokens=null puts in a pass


class Trait(Flag):
    """What other modules need to know of a setting. A section's traits hold for all its keys."""

    PATH = auto()  # It may name a file or a folder.
    CODE = auto()  # It may name the user's code, as FILE.py:NAME.
    FIXED = auto()  # A resume cannot change it.
    VERIFIED = auto()  # A resume checks what it names, so a new value means only that this moved.
    LAYOUT = auto()  # It changes how the work is done, and must not change what is learned.
    ROUNDING = auto()  # It can change the last bits of a result.
    SCORING = auto()  # With another value, the same weights get another held-out score.
    SELECTION = auto()  # It chooses among runs or checkpoints, and changes no step of a run.
    UPDATE = auto()  # Only the optimizer's updates depend on it, and no check or evaluation does.
    ALL_JOBS = auto()  # Given to a sweep's resume, it changes the jobs there are, and adds none.


@dataclass(frozen=True)
class HashedAs:
    """Names the fingerprint of what a setting points to. Equal ones mean that it only moved."""

    fingerprint: str


@dataclass(frozen=True)
class ModelConfig:
    name: Annotated[Name, Trait.PATH | Trait.VERIFIED]
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Trait.ROUNDING]
    tie_word_embeddings: Annotated[bool | None, Trait.FIXED]
    trust_remote_code: bool
    revision: Annotated[Name | None, Trait.VERIFIED] = None
    chat_template: Annotated[Name | None, Trait.PATH | Trait.VERIFIED] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, Trait.SCORING] = None
    tokenizer: Annotated[Name | None, Trait.PATH | Trait.VERIFIED] = None
    freeze_vision: Annotated[bool, Trait.FIXED] = True
    processor_kwargs: Annotated[dict[str, Any] | None, Trait.SCORING | Trait.FIXED] = None
    quantize: Annotated[Literal["nf4"] | None, Trait.FIXED] = None


@dataclass(frozen=True)
class NoAdapter:
    name: Literal["none"] = "none"


@dataclass(frozen=True)
class LoraConfig:
    name: Annotated[Literal["lora"], Trait.FIXED] = "lora"
    rank: Annotated[int, Field(gt=0, le=4096), Trait.FIXED] = 16
    alpha: Annotated[Positive, Trait.FIXED] = 32
    targets: Annotated[Name | Annotated[list[Name], Field(min_length=1)], Trait.FIXED] = (
        "all-linear"
    )
    path: Annotated[Name | None, Trait.PATH | Trait.VERIFIED] = None


@dataclass(frozen=True)
class ParallelismConfig:
    tp_size: Count
    cp_size: Count
    pp_size: Count
    world_size: Count | None
    cpu_offload: bool
    shard_size: Count | None = None
    ep_size: Count = 1

    @classmethod
    def of(
        cls, *, dp: int | None = None, cp: int = 1, pp: int = 1, tp: int = 1, ep: int = 1
    ) -> "ParallelismConfig":
        return cls(tp, cp, pp, (dp or ep) * cp * pp * tp, cpu_offload=False, ep_size=ep)

    @property
    def ranks_per_replica(self) -> int:
        return self.tp_size * self.cp_size * self.pp_size

    @property
    def ranks(self) -> int:
        return self.world_size or self.ranks_per_replica * self.ep_size

    @property
    def dp_size(self) -> int:
        return self.ranks // self.ranks_per_replica

    @property
    def sharers(self) -> int:
        """The number of ranks over which FSDP shards one copy of the weights."""
        return (self.shard_size or self.dp_size) * self.cp_size

    def data_only(self) -> "ParallelismConfig":
        """Returns the same ranks with data parallelism alone, for a model that cannot be cut."""
        shard_size = self.shard_size and self.sharers * self.tp_size
        return ParallelismConfig(1, 1, 1, self.ranks, self.cpu_offload, shard_size)


@dataclass(frozen=True)
class BackendConfig:
    name: str
    colocated: bool
    tp_size: Count | None
    replicas: Count | None
    max_sequences: Count
    cache_tokens: Count | None
    bucket_mb: Count
    on_mismatch: Literal["auto", "warn", "stop"]
    offload_optimizer: bool = field(default=False, kw_only=True)
    cuda_graphs: bool = field(default=False, kw_only=True)

    @property
    def planned_cache_tokens(self) -> int:
        """The cache's size on a CPU, and the least that a plan allows for on a GPU."""
        return self.cache_tokens or 65536


@dataclass(frozen=True)
class TorchConfig(BackendConfig):
    name: Literal["torch"]


@dataclass(frozen=True)
class VllmConfig(BackendConfig):
    name: Literal["vllm"]
    dtype: Literal["float32", "bfloat16"] | None
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None
    engine_args: dict[str, Any] | None
    merge_adapter: bool | None = None

    @property
    def gpu_share(self) -> float:
        own = (self.engine_args or {}).get("gpu_memory_utilization")
        chosen = own if isinstance(own, int | float) else self.memory_fraction
        return chosen or (0.35 if self.colocated else 0.85)


@dataclass(frozen=True)
class ClusterConfig:
    device: Annotated[Literal["auto", "cpu", "cuda"], Trait.ROUNDING]
    address: Annotated[str, Field(pattern=r"^(auto|[^/]+:\d{1,5})$")] | None
    wait: Annotated[float, Field(ge=0, le=1_000_000)]
    timeout: Seconds
    max_restarts: Natural
    parallel_jobs: Count | Literal["auto"] = 1


@dataclass(frozen=True)
class JudgeConfig:
    url: Annotated[Name | None, Trait.LAYOUT] = None
    model: Name | None = None
    prompt: Name | None = None
    pattern: Name | None = None
    range: tuple[float, float] | None = None
    # The client has 1,000 connections.
    concurrency: Annotated[int, Field(gt=0, le=1000), Trait.LAYOUT] = 16
    retries: Annotated[int, Field(ge=0, le=100), Trait.LAYOUT] = 10
    key_variable: Annotated[Name | None, Trait.LAYOUT] = None
    request_args: dict[str, Any] | None = None


@dataclass(frozen=True)
class DatasetConfig:
    path: Annotated[Name | None, Trait.PATH | Trait.VERIFIED, HashedAs("train")]
    subset: Name | None
    split: Name
    prompt_key: Annotated[Name | None, Trait.SCORING]
    answer_key: Annotated[Name | None, Trait.SCORING]
    chosen_key: Annotated[Name | None, Trait.SCORING]
    rejected_key: Annotated[Name | None, Trait.SCORING]
    reward: Annotated[Name | None, Trait.CODE, HashedAs("reward")]
    reward_pattern: Name | None
    reward_timeout: Annotated[Seconds, Trait.LAYOUT]
    reward_fallback: Annotated[float | None, Trait.SCORING]
    eval_path: Annotated[Name | None, Trait.PATH, HashedAs("held_out")]
    eval_split: Name | None
    eval_size: Count | None
    system_prompt: Annotated[str | None, Trait.SCORING]
    template: Annotated[Name | None, Trait.SCORING]
    chat_template: Annotated[bool, Trait.SCORING]
    chat_template_kwargs: Annotated[dict[str, Any] | None, Trait.SCORING]
    shuffle: bool
    generate: Literal["arithmetic", "lookup", "shapes", "reasoning_gym", "blank"] | None
    task: Name | None
    task_args: dict[str, Any] | None
    reward_workers: Annotated[Annotated[int, Field(gt=0, le=1024)] | None, Trait.LAYOUT] = None
    reward_format: Annotated[Literal["auto", "text", "messages"], Trait.SCORING] = "auto"
    eval_subset: Name | None = None
    mix: list[dict[str, Any]] | None = None  # rlexp.config.mix reads its sources.
    reward_devices: Annotated[int, Field(ge=0, le=1024), Trait.LAYOUT] = 1
    judge: JudgeConfig = JudgeConfig()
    encoding: Annotated[Name | None, Trait.VERIFIED, HashedAs("train")] = None
    eval_pick: Literal["unseen", "first"] = "unseen"
    image_key: Annotated[Name | Literal[False] | None, Trait.VERIFIED, HashedAs("train")] = False


@dataclass(frozen=True)
class EnvironmentConfig:
    name: Name = "none"
    tools: Annotated[Name | list[Name] | None, Trait.CODE, HashedAs("environment")] = None
    factory: Annotated[Name | None, Trait.CODE, HashedAs("environment")] = None
    dialogue: Annotated[Name | None, Trait.CODE, HashedAs("environment")] = None
    agent: Annotated[Name | None, Trait.CODE, HashedAs("environment")] = None
    max_turns: Annotated[Count | None, Trait.SCORING] = None
    timeout: Seconds = 60
    max_output: Annotated[Count, Trait.SCORING] = 8000
    workers: Annotated[int, Field(gt=0, le=16384), Trait.LAYOUT] = 256

    @property
    def tool_list(self) -> list[str]:
        return [self.tools] if isinstance(self.tools, str) else self.tools or []

    @property
    def has_class(self) -> bool:
        return bool(self.factory or self.dialogue)

    @property
    def owner(self) -> str | None:
        """The class or agent that gets each whole row, may make the prompt, and may reward."""
        return self.factory or self.dialogue or self.agent

    @property
    def is_used(self) -> bool:
        return bool(self.tools or self.owner)


@dataclass(frozen=True)
class Reference:
    """A frozen model that an algorithm compares the policy with."""

    name: str | None  # None is the policy's starting weights
    # If so, it scores each step's tokens, and must have the policy's tokenizer. If not, it scores
    # the rows' text before the first step, and is then freed.
    per_token: bool
    role: str = "reference"  # what messages call it. Its setting is algorithm.ROLE.
    in_evaluation: bool = False  # whether one that scores tokens also scores held-out ones


@dataclass(frozen=True)
class Needs:
    """What an algorithm asks of a run. This is all that the rest of rlexp knows about it."""

    group_size: int = 0  # completions that it samples and has graded for each row, if any
    reference: Reference | None = None
    batches_per_step: int = 1  # the most that a step draws from the dataset
    sequences_per_pass: int = 1  # that its loss must see together
    least_rows: int = 1  # in a step's batch
    minibatches: bool = False  # whether it follows train.minibatches
    reward: bool = True  # whether the completions that it samples must be graded
    staleness: bool = False  # whether it follows train.staleness, by using its RolloutSupply
    own_loss: bool = False  # whether its loss is the model's own, with any term for the routers

    @property
    def generator(self) -> bool:
        return self.group_size > 0


@dataclass(frozen=True)
class AlgorithmConfig:
    """The base of each algorithm's settings, which stand in that algorithm's module.

    A setting whose name starts with `custom_` names a function of the user's, and the run loads it.
    """

    name: Annotated[str, Trait.FIXED]

    @property
    def needs(self) -> Needs:
        return Needs()

    def check(self) -> None:
        """Raises UsageError if the settings contradict each other."""

    @property
    def usual_updates(self) -> int:
        """The optimizer steps that `train.minibatches=null` makes of each batch."""
        return 1


def _any_algorithm(_: Any, handler: GetCoreSchemaHandler) -> Any:
    union = reduce(operator.or_, settings_types().values())
    return handler.generate_schema(Annotated[union, Field(discriminator="name")])


@dataclass(frozen=True)
class SamplingConfig:
    temperature: Positive
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: Annotated[int, Field(ge=2)] | None
    max_new_tokens: Annotated[Count, Trait.SCORING]
    stop: Annotated[Name | list[Name] | None, Trait.SCORING] = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


@dataclass(frozen=True)
class TrainConfig:
    steps: Annotated[Natural, Trait.ALL_JOBS]
    batch_size: Count
    lr: Annotated[NonNegative, Trait.UPDATE]
    warmup_steps: Annotated[Natural | Annotated[float, Field(gt=0, lt=1)], Trait.UPDATE]
    schedule: Annotated[Literal["constant", "linear", "cosine"], Trait.UPDATE]
    min_lr_ratio: Annotated[Proportion, Trait.UPDATE]
    weight_decay: Annotated[NonNegative, Trait.UPDATE]
    betas: Annotated[tuple[BelowOne, BelowOne], Trait.UPDATE]
    eps: Annotated[Positive, Trait.UPDATE]
    max_grad_norm: Annotated[Positive | None, Trait.UPDATE]
    micro_batch_tokens: Annotated[Count | None, Trait.LAYOUT | Trait.ROUNDING]
    max_length: Annotated[Annotated[int, Field(ge=2)] | None, Trait.SCORING]
    activation_checkpointing: Annotated[bool, Trait.LAYOUT | Trait.ROUNDING]
    max_skipped_updates: Natural
    compile: Annotated[bool, Trait.LAYOUT | Trait.ROUNDING] = False
    minibatches: Count = 1
    epochs: Annotated[Positive | None, Trait.ALL_JOBS] = None
    staleness: Annotated[int, Field(ge=0, le=1024)] = 0
    replay_routes: bool = False
    router_loss_coef: NonNegative | None = 0
    optimizer: Annotated[Literal["adamw", "muon"], Trait.FIXED] = "adamw"
    momentum: Annotated[BelowOne, Trait.UPDATE] = 0.95

    @property
    def most_pass_tokens(self) -> int:
        return self.micro_batch_tokens or DEFAULT_PASS_TOKENS


@dataclass(frozen=True)
class CheckpointConfig:
    every: Natural
    keep: Count | None
    keep_best: Natural = 0


@dataclass(frozen=True)
class EvalConfig:
    every: Natural
    temperature: Annotated[NonNegative, Trait.SCORING]
    samples: Count
    pass_reward: float
    patience: Annotated[Count | None, Trait.ALL_JOBS] = None
    pass_part: Name | None = None
    metric: Annotated[Name | None, Trait.SELECTION | Trait.ALL_JOBS] = None
    benchmarks: list[dict[str, Any]] | None = None  # rlexp.config.mix reads them.
    prune: Annotated[bool, Trait.SELECTION | Trait.ALL_JOBS] = False


@dataclass(frozen=True)
class LoggerConfig:
    name: Literal["wandb", "tensorboard", "none"]
    mode: Literal["offline", "online", "disabled"]
    project: Name
    entity: Name | None
    samples_per_step: Natural | None


@with_config(ConfigDict(extra="forbid", strict=True, allow_inf_nan=False))
@dataclass(frozen=True)
class Config:
    model: ModelConfig
    parallelism: Annotated[ParallelismConfig, Trait.LAYOUT | Trait.ROUNDING]
    backend: Annotated[
        TorchConfig | VllmConfig, Field(discriminator="name"), Trait.LAYOUT | Trait.ROUNDING
    ]
    cluster: Annotated[ClusterConfig, Trait.LAYOUT | Trait.ALL_JOBS]
    dataset: DatasetConfig
    algorithm: Annotated[AlgorithmConfig, GetPydanticSchema(_any_algorithm)]
    sampling: SamplingConfig
    train: TrainConfig
    eval: EvalConfig
    checkpoint: Annotated[CheckpointConfig, Trait.LAYOUT | Trait.ALL_JOBS]
    logger: Annotated[LoggerConfig, Trait.LAYOUT | Trait.ALL_JOBS]
    resume: Name | None
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    numerics: Annotated[Literal["fast", "exact"], Trait.FIXED | Trait.ROUNDING] = "fast"
    adapter: Annotated[NoAdapter | LoraConfig, Field(discriminator="name")] = NoAdapter()
    environment: EnvironmentConfig = EnvironmentConfig()
    trust_run_code: Annotated[bool, Trait.LAYOUT | Trait.ALL_JOBS] = False

    @property
    def only_evaluates(self) -> bool:
        """Whether it scores a model and trains nothing, which `train.steps=0` asks for."""
        return self.train.steps == 0

    @property
    def most_rows_per_step(self) -> int:
        return self.train.batch_size * self.algorithm.needs.batches_per_step
