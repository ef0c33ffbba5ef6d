"""A run's peak memory on each device and on the host, and whether that fits."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from rlexp.config.schema import Config, VllmConfig
from rlexp.console import held_warnings
from rlexp.modeling.loading import ModelSpec
from rlexp.parallel.cuts import HeadShare
from rlexp.plan.generator import generator_model
from rlexp.plan.memory.lengths import Lengths
from rlexp.plan.memory.rank_bytes import FLOAT32, RankMemory
from rlexp.plan.memory.rank_shapes import rank_shapes
from rlexp.plan.models import reference_spec
from rlexp.plan.reward_models import RewardSource
from rlexp.runtime.feature_cache import SPARE_BYTES
from rlexp.runtime.placement import Placement

GIB = 2**30
USABLE = 0.9  # of a device or a host. The rest is the margin for the estimate's error.
# A process with torch, one with vLLM too, and Ray's own. Only whole runs' peaks were measured.
_PROCESS, _VLLM_PROCESS, _RAY = int(0.55 * GIB), int(1.3 * GIB), int(0.4 * GIB)
# The tools' server and each process that it forks, as measured with code that imports nothing.
_TOOL_SERVER, _TOOL_PROCESS = 21 * 2**20, 2 * 2**20
_AGENT_SERVER, _AGENT_PROCESS = 95 * 2**20, 25 * 2**20  # with OpenAI's Agents SDK
# These are allowances, not measurements.
_CUDA_CONTEXT, _CUDA_PROCESS = int(0.75 * GIB), 2 * GIB  # on the device, and on the host
_CUDA_SLACK = 1.1
_VLLM_WORKSPACE = int(1.5 * GIB)  # activations, logits and CUDA graphs
_REWARD_PASS = 24  # values for each token and hidden unit, in a layer that keeps no activations


@dataclass(frozen=True)
class Holding:
    """Of the ranks that differ only in their data- and context-parallel place."""

    ranks: range
    layers: range
    heads: HeadShare | None
    state: int  # bytes of weights, gradients, optimizer state and reference
    peak: int  # with the largest phase of a step, and with a generator that shares the GPU


@dataclass(frozen=True)
class Hardware:
    """The bytes of one GPU and of one node, where they are known."""

    gpu: int | None = None
    host: int | None = None
    gpus_per_node: int = 8


@dataclass(frozen=True)
class MemoryEstimate:
    holdings: list[Holding]
    generator: int  # the least that each of a generator's own ranks needs, if it has any
    generator_share: float | None  # of a GPU, which vLLM takes and keeps to
    host: int  # on the fullest node
    reward: int = 0  # of each rank of the reward models
    is_counted: bool = True  # whether the activations are those of the real pass

    @property
    def peak(self) -> int:
        return max(holding.peak for holding in self.holdings)

    def shortfalls(self, hardware: Hardware, usable: float = USABLE) -> list[str]:
        """Says what does not fit. `usable` is the share of the memory that may be filled."""
        needs = [("a node's host memory", self.host, hardware.host)]
        if hardware.gpu:
            needs.insert(0, ("a trainer's GPU", self.peak, hardware.gpu))
        found = [
            f"{what} needs {size(needed)} of its {size(room)}"
            for what, needed, room in needs
            if room and needed > usable * room
        ]
        if hardware.gpu and self.reward > usable * hardware.gpu:
            found.append(f"a reward model needs {size(self.reward)} of its {size(hardware.gpu)}")
        room = int((self.generator_share or 1) * (hardware.gpu or 0))
        if hardware.gpu and self.generator > usable * room:
            found.append(f"the generator needs {size(self.generator)} of its {size(room)}")
        return found


class Estimator:
    """Estimates many settings of one model."""

    def __init__(
        self,
        model: PreTrainedConfig,
        hardware: Hardware | None = None,
        reference: PreTrainedConfig | None = None,
        reward_models: Iterable[RewardSource] = (),
    ) -> None:
        """`reference` is the config of a reference or teacher that is another model."""
        self._model, self._hardware = model, hardware or Hardware()
        self._reference, self._reward_models = reference, list(reward_models)

    def estimate(
        self, config: Config, spec: ModelSpec, placement: Placement, lengths: Lengths
    ) -> MemoryEstimate:
        layout, device = config.parallelism, placement.device
        shapes = rank_shapes(spec, self._model, layout.tp_size, layout.pp_size)
        ranks = [RankMemory(config, spec, shape, lengths, device) for shape in shapes]
        is_apart = config.model.quantize and not spec.four_bit  # Only the reference is quantised.
        if reference := self._reference or (self._model if is_apart else None):
            ranks = self._with_reference(ranks, reference)
        reward = self._reward(config, spec, lengths, device)
        generator, share = self._generator(config, spec, placement, lengths)
        taken = max(generator, int((share or 0) * (self._hardware.gpu or 0)))
        per_stage, holdings = layout.ranks // layout.pp_size, []
        for rank in ranks:
            shape, first = rank.shape, rank.shape.stage * per_stage
            numbers = range(first + shape.tp_rank, first + per_stage, layout.tp_size)
            peak = _peak(rank, placement, taken)
            if device == "cuda" and placement.reward_devices == 0 and 0 in numbers:
                peak += reward
            holdings.append(Holding(numbers, shape.layers, shape.heads, rank.state, peak))
        host = self._host(ranks, holdings, placement, generator)
        host += placement.reward_ranks * reward if device == "cpu" else 0
        host += environment_processes(config, lengths)[1]
        if spec.vision:  # The features of a step, or of an evaluation, and some earlier ones.
            tokens = max(each.prompts * each.prompt for each in lengths.splits)
            host += FLOAT32 * shapes[0].hidden * tokens + SPARE_BYTES
        return MemoryEstimate(holdings, generator, share, host, reward, shapes[0].is_counted)

    def _with_reference(self, ranks: list[RankMemory], model: PreTrainedConfig) -> list[RankMemory]:
        config = ranks[0].config
        with held_warnings():  # The planner gives them.
            spec = reference_spec(config, ranks[0].spec, model)
        if not spec.sharded:
            config = replace(config, parallelism=config.parallelism.data_only())
        shapes = rank_shapes(spec, model, config.parallelism.tp_size, config.parallelism.pp_size)
        return [
            replace(rank, other=replace(rank, config=config, spec=spec, shape=shape))
            for rank, shape in zip(ranks, itertools.cycle(shapes))
        ]

    def _reward(self, config: Config, spec: ModelSpec, lengths: Lengths, device: str) -> int:
        """Returns the bytes of a rank that holds the reward models, and runs one at a time."""
        if not (models := self._reward_models):
            return 0
        tokens = max(lengths.longest_of_all, min(config.train.most_pass_tokens, lengths.step))
        hidden = max(getattr(each.config.get_text_config(), "hidden_size", 0) for each in models)
        values = sum(each.parameters for each in models) + _REWARD_PASS * hidden * tokens
        process = _PROCESS if device == "cpu" else _CUDA_CONTEXT
        return process + spec.torch_dtype.itemsize * values

    def _generator(
        self, config: Config, spec: ModelSpec, placement: Placement, lengths: Lengths
    ) -> tuple[int, float | None]:
        """Returns the least bytes of a generator's own rank, and its share of a GPU."""
        if (own := placement.generator) is None:
            return 0, None
        backend, on_cpu = config.backend, placement.device == "cpu"
        spec = generator_model(config, self._model, spec, own)
        shape = rank_shapes(spec, self._model, own.tp_size, 1)[0]
        if not isinstance(backend, VllmConfig):
            decoding = RankMemory(config, spec, shape, lengths, placement.device).decoding
            weights = FLOAT32 * shape.trained + shape.frozen_bytes + shape.tower.weight_bytes
            process = _PROCESS if on_cpu else _CUDA_CONTEXT
            return weights + decoding(own.replicas) + process, None
        width = spec.torch_dtype.itemsize
        token = len(shape.layers) * shape.keys_and_values * width
        weights = width * shape.parameters + shape.tower.weight_bytes
        if on_cpu:
            cache = token * max(backend.planned_cache_tokens, 2 * lengths.longest_of_all)
            return weights + cache + _VLLM_PROCESS, None
        # It starts if one sequence fits, but then it decodes the longest ones one at a time.
        least = weights + token * lengths.longest_of_all + _VLLM_WORKSPACE
        return least, backend.gpu_share

    def _host(
        self, ranks: list[RankMemory], holdings: list[Holding], placement: Placement, generator: int
    ) -> int:
        driver = 0 if placement.in_process else _PROCESS + _RAY
        generators = placement.generator.ranks if placement.generator else 0
        copies = max(rank.weight_copies for rank in ranks)
        if placement.device == "cpu":
            trainers = sum((each.peak + copies) * len(each.ranks) for each in holdings)
            return driver + generators * generator + trainers
        nodes = -(-sum(placement.blocks) // self._hardware.gpus_per_node)
        offloaded = copies + max(r.offloaded if placement.offloads else r.parked for r in ranks)
        trainers = min(placement.ranks, self._hardware.gpus_per_node)
        return driver + trainers * offloaded + -(-placement.processes // nodes) * _CUDA_PROCESS


def size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB"


def environment_processes(config: Config, lengths: Lengths) -> tuple[int, int]:
    """Returns how many episodes may each have a process at once, and the bytes of those."""
    if not (environment := config.environment).is_used:
        return 0, 0
    count = min(max(each.prompts * each.samples for each in lengths.splits), environment.workers)
    if environment.agent:
        return count, _AGENT_SERVER + _AGENT_PROCESS * count
    return count, _TOOL_SERVER + _TOOL_PROCESS * count


def _peak(rank: RankMemory, placement: Placement, generator: int) -> int:
    own, phases = placement.generator, [rank.peak]
    if rank.config.algorithm.needs.generator and not own:
        layout = rank.config.parallelism
        kept = rank.kept_for_graphs(layout.dp_size * layout.cp_size)
        phases = [rank.peak + kept, rank.generating]
    passing = max(phases) - rank.resting
    if placement.device == "cpu":
        return _PROCESS + rank.resting + passing + rank.heap_holes(passing)
    passing = int(_CUDA_SLACK * passing)
    if own and own.colocated:  # They take turns, and a sleeping generator keeps its context.
        bucket = max(rank.config.backend.bucket_mb * 2**20, FLOAT32 * rank.shape.largest)
        bucket *= 1 if placement.ranks == 1 else 3  # The ranks' parts arrive beside it.
        passing = _CUDA_CONTEXT + max(passing, generator + bucket - rank.parked)
    return _CUDA_CONTEXT + rank.resting + passing
