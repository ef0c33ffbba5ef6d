"""The type and range of every setting. Defaults and explanations are in conf/."""

import operator
from dataclasses import dataclass, field
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal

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


@dataclass(frozen=True)
class ModelConfig:
    name: Name
    dtype: Literal["auto", "float32", "bfloat16"]
    tie_word_embeddings: bool | None
    trust_remote_code: bool
    revision: Name | None = None
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tokenizer: Name | None = None


@dataclass(frozen=True)
class NoAdapter:
    name: Literal["none"] = "none"


@dataclass(frozen=True)
class LoraConfig:
    name: Literal["lora"] = "lora"
    rank: Annotated[int, Field(gt=0, le=4096)] = 16
    alpha: Positive = 32
    targets: Name | Annotated[list[Name], Field(min_length=1)] = "all-linear"
    path: Name | None = None


@dataclass(frozen=True)
class ParallelismConfig:
    tp_size: Count
    cp_size: Count
    pp_size: Count
    world_size: Count | None
    cpu_offload: bool
    shard_size: Count | None = None

    @classmethod
    def of(cls, *, dp: int = 1, cp: int = 1, pp: int = 1, tp: int = 1) -> "ParallelismConfig":
        return cls(tp, cp, pp, dp * cp * pp * tp, cpu_offload=False)

    @property
    def ranks_per_replica(self) -> int:
        return self.tp_size * self.cp_size * self.pp_size

    @property
    def ranks(self) -> int:
        return self.world_size or self.ranks_per_replica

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
    device: Literal["auto", "cpu", "cuda"]
    address: Annotated[str, Field(pattern=r"^(auto|[^/]+:\d{1,5})$")] | None
    wait: Annotated[float, Field(ge=0, le=1_000_000)]
    timeout: Seconds
    max_restarts: Natural
    parallel_jobs: Count | Literal["auto"] = 1


@dataclass(frozen=True)
class JudgeConfig:
    url: Name | None = None
    model: Name | None = None
    prompt: Name | None = None
    pattern: Name | None = None
    range: tuple[float, float] | None = None
    concurrency: Annotated[int, Field(gt=0, le=1000)] = 16  # The client has 1,000 connections.
    retries: Annotated[int, Field(ge=0, le=100)] = 10
    key_variable: Name | None = None
    request_args: dict[str, Any] | None = None


@dataclass(frozen=True)
class DatasetConfig:
    path: Name | None
    subset: Name | None
    split: Name
    prompt_key: Name | None
    answer_key: Name | None
    chosen_key: Name | None
    rejected_key: Name | None
    reward: Name | None
    reward_pattern: Name | None
    reward_timeout: Seconds
    reward_fallback: float | None
    eval_path: Name | None
    eval_split: Name | None
    eval_size: Count | None
    system_prompt: str | None
    template: Name | None
    chat_template: bool
    chat_template_kwargs: dict[str, Any] | None
    shuffle: bool
    generate: Literal["arithmetic", "lookup", "reasoning_gym"] | None
    task: Name | None
    task_args: dict[str, Any] | None
    reward_workers: Annotated[int, Field(gt=0, le=1024)] | None = None
    reward_format: Literal["auto", "text", "messages"] = "auto"
    eval_subset: Name | None = None
    mix: list[dict[str, Any]] | None = None  # rlexp.config.mix reads its sources.
    reward_devices: Annotated[int, Field(ge=0, le=1024)] = 1
    judge: JudgeConfig = JudgeConfig()
    encoding: Name | None = None
    eval_pick: Literal["unseen", "first"] = "unseen"


@dataclass(frozen=True)
class EnvironmentConfig:
    name: Name = "none"
    tools: Name | list[Name] | None = None
    factory: Name | None = None
    dialogue: Name | None = None
    max_turns: Count | None = None
    timeout: Seconds = 60
    max_output: Count = 8000
    workers: Annotated[int, Field(gt=0, le=16384)] = 256

    @property
    def tool_list(self) -> list[str]:
        return [self.tools] if isinstance(self.tools, str) else self.tools or []

    @property
    def has_class(self) -> bool:
        return bool(self.factory or self.dialogue)

    @property
    def is_used(self) -> bool:
        return bool(self.tools) or self.has_class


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
    minibatches: bool = False  # whether it follows train.minibatches
    reward: bool = True  # whether the completions that it samples must be graded
    staleness: bool = False  # whether it follows train.staleness, by using its RolloutSupply

    @property
    def generator(self) -> bool:
        return self.group_size > 0


@dataclass(frozen=True)
class AlgorithmConfig:
    """The base of each algorithm's settings, which stand in that algorithm's module.

    A setting whose name starts with `custom_` names a function of the user's, and the run loads it.
    """

    name: str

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
    max_new_tokens: Count
    stop: Name | list[Name] | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


@dataclass(frozen=True)
class TrainConfig:
    steps: Natural
    batch_size: Count
    lr: NonNegative
    warmup_steps: Natural
    schedule: Literal["constant", "linear", "cosine"]
    min_lr_ratio: Proportion
    weight_decay: NonNegative
    betas: tuple[BelowOne, BelowOne]
    eps: Positive
    max_grad_norm: Positive | None
    micro_batch_tokens: Count | None
    max_length: Annotated[int, Field(ge=2)] | None
    activation_checkpointing: bool
    max_skipped_updates: Natural
    compile: bool = False
    minibatches: Count = 1
    epochs: Positive | None = None
    staleness: Annotated[int, Field(ge=0, le=1024)] = 0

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
    temperature: NonNegative
    samples: Count
    pass_reward: float
    patience: Count | None = None
    pass_part: Name | None = None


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
    parallelism: ParallelismConfig
    backend: Annotated[TorchConfig | VllmConfig, Field(discriminator="name")]
    cluster: ClusterConfig
    dataset: DatasetConfig
    algorithm: Annotated[AlgorithmConfig, GetPydanticSchema(_any_algorithm)]
    sampling: SamplingConfig
    train: TrainConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    logger: LoggerConfig
    resume: Name | None
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    numerics: Literal["fast", "exact"] = "fast"
    adapter: Annotated[NoAdapter | LoraConfig, Field(discriminator="name")] = NoAdapter()
    environment: EnvironmentConfig = EnvironmentConfig()
    # The keys that overrides named, which tells a user's choice from a preset's. It is no setting,
    # and is None in a config that was made or changed by hand.
    chosen: ClassVar[frozenset[str] | None] = None

    @property
    def most_rows_per_step(self) -> int:
        return self.train.batch_size * self.algorithm.needs.batches_per_step
