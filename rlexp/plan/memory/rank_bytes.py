"""The bytes that one trainer rank holds, at rest and in each phase of a step.

docs/memory.md gives the terms in words, and how close they come to measured peaks.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from rlexp.batching.micro_batches import Batching
from rlexp.config.schema import Config
from rlexp.kernels.copies import COPIED_BYTES
from rlexp.kernels.nf4 import BLOCK
from rlexp.modeling.bands import BAND
from rlexp.modeling.caches.reads import page_size
from rlexp.modeling.exact.model import PASSES
from rlexp.modeling.exact.products import SLICES
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.packed import chunk_rows
from rlexp.plan.memory.lengths import Lengths
from rlexp.plan.memory.rank_shapes import RankShape
from rlexp.rollouts.staleness import WEIGHT_COPIES

FLOAT32, FLOAT64, NF4 = 4, 8, 1 / 2 + 4 / BLOCK  # bytes


@dataclass(frozen=True)
class RankMemory:
    config: Config
    spec: ModelSpec
    shape: RankShape
    lengths: Lengths
    device: str
    other: "RankMemory | None" = None  # its part of a reference or teacher that is another model

    @property
    def peak(self) -> int:
        """The most that it holds while it trains or scores."""
        phases = [self.training]
        for lengths in self.lengths.splits:
            phases.append(self.resting + replace(self, lengths=lengths)._scoring())
            if self.other:
                held = self._towers + (0 if self._offloads else self._beside_reference)
                phases.append(held + replace(self.other, lengths=lengths)._scoring())
        return max(phases)

    @property
    def sharded_state(self) -> int:
        """This rank's share of the weights, gradients, moments and a lasting reference."""
        lasting = self._reference if self._reference_lasts else 0
        own = 2 * FLOAT32 * self.shape.trained + self._moments + self.shape.frozen_bytes
        return own // self._sharers + lasting

    @property
    def state(self) -> int:
        """What of that is on the device, where exact numerics sum the gradients in float64."""
        exact = self._gradients * (1 + self._offloads) if self.spec.exact else 0
        sharded = 0 if self._offloads else self.sharded_state
        return exact + sharded + self._towers + FLOAT32 * self.shape.tower.trained

    @property
    def resting(self) -> int:
        """Between two steps there are no gradients."""
        return self._towers + (0 if self._offloads else self.sharded_state - self._gradients)

    @property
    def offloaded(self) -> int:
        """The most of that on the host, under `parallelism.cpu_offload`."""
        return max(self.sharded_state, self._beside_reference)

    @property
    def parked(self) -> int:
        """What of that waits on the host while a colocated generator runs."""
        parks = self.config.backend.offload_optimizer and not self._offloads
        return self._moments // self._sharers if parks else 0

    @property
    def weight_copies(self) -> int:
        """The earlier steps' weights that it may keep on the host, under staleness."""
        kept = self.config.train.staleness and self.config.checkpoint.every
        return WEIGHT_COPIES * FLOAT32 * self.shape.trained // self._sharers if kept else 0

    @property
    def training(self) -> int:
        activations, scratch = self._activations(), self._scratch() + self._gathered()
        # The embedding's gradient is made whole before it is added.
        scratch += 0 if self.spec.adapter else FLOAT32 * self.shape.largest
        # The first pass frees activations as it makes gradients.
        first = activations - min(activations, 0 if self._offloads else self._gradients)
        later = int(self._second_pass * activations)
        passes = scratch + max(first, later)
        return self.state + max(passes, self._picture(backward=True), self._orthogonalising)

    def heap_holes(self, passing: int) -> int:
        """Returns what glibc's heap loses between the `passing` bytes that come and go in a step.

        The shares are fitted to measured peaks. A pass reuses the holes of the one before badly.
        """
        recomputes = self.config.train.activation_checkpointing
        freed_early = self._all_layers() if recomputes else 0
        unfilled = 0.25 if self.spec.adapter else 0.1  # Whole gradients fill many of those holes.
        return int((0.05 + 0.35 * self._second_pass) * passing + unfilled * freed_early)

    @property
    def generating(self) -> int:
        """The peak while this rank itself decodes."""
        whole = self._sharers > 1 or self._offloads  # Then all layers are gathered at once.
        gathered = self._held(self.shape.parameters) if whole else 0
        layout = self.config.parallelism
        if layout.ep_size > 1 and self.spec.exact:  # It gathers the experts' slices instead.
            gathered -= self._held(self.shape.experts)
        if layout.ep_size > 1 and not self._keeps_experts:  # FSDP has gathered its own ones too.
            gathered += self._held(self.shape.experts) // layout.ep_size
        return self.resting + gathered + self.decoding(layout.dp_size * layout.cp_size)

    def decoding(self, replicas: int) -> int:
        """Returns what the built-in generator needs beside its weights."""
        return max(replace(self, lengths=each)._decoding(replicas) for each in self.lengths.splits)

    def _decoding(self, replicas: int) -> int:
        config, shape, lengths = self.config, self.shape, self.lengths
        sequences, tokens = self._in_cache(replicas)
        states = sequences * shape.recurrent * (FLOAT64 if self.spec.exact else FLOAT32)
        logits = 4 * FLOAT32 * sequences * shape.vocabulary * config.parallelism.tp_size
        prompts = min(config.train.most_pass_tokens, sequences * lengths.prompt)
        prefill = max(prompts, lengths.prompt) * max(shape.activations)
        passing = states + logits + self._dequantised + max(prefill, self._picture())
        return self._cache_and_copies(tokens) + passing

    def kept_for_graphs(self, replicas: int) -> int:
        """Returns what CUDA graphs hold on to between rollouts."""
        shape, splits = self.shape, self.lengths.splits
        if (
            not self.config.backend.cuda_graphs
            or self.spec.exact
            or shape.experts
            or shape.recurrent
        ):
            return 0
        tokens = max(replace(self, lengths=each)._in_cache(replicas)[1] for each in splits)
        is_gathered = self._sharers > 1 or self._offloads  # Then they keep what FSDP has gathered.
        frozen = self._held(shape.parameters - shape.trained) if is_gathered else 0
        return self._cache_and_copies(tokens) + frozen

    def _in_cache(self, replicas: int) -> tuple[int, int]:
        page = page_size(self.device, self.spec.torch_dtype) if self.spec.packed else None
        return self.lengths.in_cache(self.config.backend, replicas, page)

    def _cache_and_copies(self, tokens: int) -> int:
        shape = self.shape
        width = FLOAT32 if self.device == "cpu" and self.spec.packed else self._width
        if self.spec.exact:
            width, copies = FLOAT64, SLICES[self.spec.dtype] * shape.parameters
        elif self._width < FLOAT32:
            copies = self._width * shape.trained
        else:
            dense = shape.parameters - shape.experts
            copies = min(FLOAT32 * dense, COPIED_BYTES) if self.device == "cpu" else 0
        return tokens * len(shape.layers) * shape.keys_and_values * width + copies

    def _scoring(self) -> int:
        """Returns what a pass with no gradients needs beside the weights: a layer at a time."""
        gathered = self._width * self._in_use if self._sharers > 1 or self._offloads else 0
        return max(self._scratch() + gathered, self._picture())

    def _picture(self, *, backward: bool = False) -> int:
        """Returns what the tower needs for the largest picture, or else for a whole prompt's."""
        tower = self.shape.tower
        values = tower.values * (self.lengths.picture or self.lengths.prompt)
        return self._width * (values if backward and tower.trained else values // tower.layers)

    def _activations(self) -> int:
        """Returns what the forward passes that are in flight keep for their backward passes."""
        shape, stages = self.shape, self.config.parallelism.pp_size
        in_flight = min(stages - shape.stage, self._passes)
        if not self.config.train.activation_checkpointing:
            return in_flight * self._all_layers()
        inputs = self._tokens * shape.hidden * FLOAT32
        return in_flight * len(shape.layers) * inputs + self._layer()

    def _all_layers(self) -> int:
        kept = self.shape.activations
        return self._tokens * sum(kept) + len(kept) * self._attention()

    def _layer(self) -> int:
        """Returns what the largest layer keeps of one pass."""
        return self._tokens * max(self.shape.activations) + self._attention()

    def _attention(self) -> int:
        """Returns what attention keeps beyond the counted pass, which had one short sequence."""
        lengths, together = self.lengths, self._sequences_per_prompt
        # Each sequence gathers its own copy of the prompt's keys, on every context-parallel rank.
        copies = (lengths.prompt + together * lengths.longest) / (
            lengths.prompt + together * lengths.reply
        )
        keys = self._tokens if self.spec.exact else int(self._pass_tokens * copies)
        repeats = self.spec.exact or (self.device == "cuda" and self._width == FLOAT32)
        if repeats and (heads := self.shape.heads):
            keys *= -(-self.shape.query_heads // len(heads.key_value.held))  # See masked_attention.
        is_eager = not self.spec.packed and self.spec.attention == "eager"
        scores = self._scores * FLOAT32 if is_eager else 0
        return (keys - self._tokens) * self.shape.keys_and_values * self._width + scores

    def _scratch(self) -> int:
        """Returns what a pass needs only for a moment: logits, masks and one layer's values."""
        shape, lengths, logits = self.shape, self.lengths, 0
        if shape.stage == self.config.parallelism.pp_size - 1:
            vocabulary = shape.vocabulary
            if self.spec.exact:
                vocabulary *= self.config.parallelism.tp_size
            replies = self._sequences_per_prompt * lengths.reply
            scored = replies / (lengths.prompt + replies) if self.spec.packed else 1
            values = int(self._tokens * scored) * vocabulary
            chunk = vocabulary * chunk_rows(vocabulary, 0 if self.spec.exact else shape.hidden)
            logits = 3 * FLOAT32 * (min(values, chunk) if self.spec.packed else values)
        is_fused = self.device == "cuda" and self._width < FLOAT32 and not shape.softcaps
        masks = 0 if is_fused else self._tokens * lengths.longest * self._width
        scores = 4 * FLOAT32 * self._scores if shape.softcaps else 0
        if self.spec.exact:  # It attends in bands, and slices one weight at a time.
            masks, scores = 0, 6 * FLOAT64 * BAND * lengths.longest * shape.query_heads
            scores += SLICES[self.spec.dtype] * shape.largest
        return logits + masks + scores + self._dequantised + self._layer()

    def _gathered(self) -> int:
        """Returns the copies of weights that FSDP or autocast makes during a pass."""
        shape = self.shape
        if self._sharers == 1 and not self._offloads:
            return self._width * shape.trained if self._width < FLOAT32 else 0
        is_cast = self._keeps_experts and self._width < FLOAT32 and not self.spec.adapter
        cast = self._width * shape.experts // self._sharers if is_cast else 0
        return cast + self._in_use * (self._width if self.spec.adapter else 2 * FLOAT32)

    @property
    def _keeps_experts(self) -> bool:
        """Whether it holds its experts whole, outside FSDP."""
        return 1 < self.config.parallelism.ep_size == self._sharers and not self._offloads

    @property
    def _in_use(self) -> int:
        """The parameters that FSDP has gathered at one time: two layers, and all outside layers."""
        shape = self.shape
        elsewhere = shape.experts - shape.experts // self.config.parallelism.ep_size
        layers = 2 * (shape.in_layers - elsewhere) // len(shape.layers)
        return shape.parameters - shape.in_layers + layers

    @cached_property
    def _pass_tokens(self) -> int:
        """The tokens of the largest micro-batch. A sequence, or a pair, is never split."""
        config, lengths = self.config, self.lengths
        whole = lengths.prompt + config.algorithm.needs.sequences_per_pass * lengths.reply
        if not self.spec.packed:
            return whole
        per_pass = -(-self._replica_tokens // (2 * config.parallelism.pp_size - 1))
        rules = Batching.on(
            self.device, config.train.micro_batch_tokens, pictures=bool(self.spec.vision)
        )
        if self.spec.exact:
            rules, per_pass = PASSES, -(-lengths.step // config.train.minibatches // 2)
        budget = rules.pass_tokens(self._replica_tokens)
        row = lengths.step // config.train.batch_size
        # Rows join a pass whole. As many as fit on average count as the longest, and of groups as
        # many as would fit with half-length completions.
        if config.algorithm.needs.generator:
            shorter = row - config.algorithm.needs.group_size * lengths.reply // 2
            filled = budget // max(shorter, 1) * row if row < budget else budget
        else:
            filled = budget // max(row, 1) * whole
        chunk = min(row, rules.chunk_tokens(lengths.prompt))
        return max(whole, min(max(min(budget, filled), chunk), per_pass))

    @property
    def _sequences_per_prompt(self) -> int:
        needs = self.config.algorithm.needs
        fitting = min(needs.group_size, self._pass_tokens // self.lengths.reply)
        return max(fitting, needs.sequences_per_pass)

    @property
    def _replica_tokens(self) -> int:
        updates = self.config.parallelism.dp_size * self.config.train.minibatches
        return -(-self.lengths.step // updates)

    @property
    def _passes(self) -> int:
        return -(-self._replica_tokens // self._pass_tokens)

    @property
    def _second_pass(self) -> float:
        """The size of a step's second pass, as a share of its first."""
        return min(max(self._replica_tokens / self._pass_tokens - 1, 0), 1)

    @property
    def _tokens(self) -> int:
        return -(-self._pass_tokens // self.config.parallelism.cp_size)

    @property
    def _scores(self) -> int:
        return self._tokens * self.lengths.longest * self.shape.query_heads

    @property
    def _towers(self) -> int:
        """The vision tower with AdamW's moments, and a reference's. They are never shared out."""
        tower, reference = self.shape.tower, self.config.algorithm.needs.reference
        has_another = reference and not (self.spec.adapter and reference.name is None)
        other = (self.other or self).shape.tower.weight_bytes if has_another else 0
        return tower.weight_bytes + 2 * FLOAT32 * tower.trained + other

    @property
    def _reference(self) -> int:
        """A reference whose shape is not known counts as a model of the policy's size."""
        if (reference := self.config.algorithm.needs.reference) is None:
            return 0
        if self.spec.adapter and reference.name is None:  # It shares the base.
            return FLOAT32 * self.shape.trained // self._sharers
        model = self.other or self
        layers, others = model.shape.in_layers, model.shape.parameters - model.shape.in_layers
        saved = (self._width - NF4) * model.shape.packed
        return int(self._width * layers - saved + FLOAT32 * others) // model._sharers

    def _held(self, parameters: int) -> int:
        """Returns the bytes of so many gathered parameters, with their share of packed ones."""
        packed = self.shape.packed / self.shape.parameters
        return int(parameters * (self._width - packed * (self._width - NF4)))

    @property
    def _dequantised(self) -> int:
        """A packed matrix is whole for the moment of its product."""
        return self._width * self.shape.largest_packed

    @property
    def _beside_reference(self) -> int:
        """All weights while a reference scores. One that does not last precedes the optimizer."""
        if self._reference_lasts:
            return self.sharded_state - self._gradients
        own = FLOAT32 * self.shape.trained + self.shape.frozen_bytes
        return own // self._sharers + self._reference

    @property
    def _reference_lasts(self) -> bool:
        return bool((reference := self.config.algorithm.needs.reference) and reference.per_token)

    @property
    def _moments(self) -> int:
        """AdamW has two for each parameter, and Muon one."""
        by_muon = self.shape.matrices if self.config.train.optimizer == "muon" else 0
        return FLOAT32 * (2 * self.shape.trained - by_muon)

    @property
    def _orthogonalising(self) -> int:
        """Muon's copies of one whole matrix, which counts as a third of a layer's."""
        if self.config.train.optimizer != "muon":
            return 0
        layout, layer = self.config.parallelism, self.shape.matrices // len(self.shape.layers)
        return (
            6 * FLOAT32 * layer * layout.tp_size // 3 // (layout.ranks if self.shape.experts else 1)
        )

    @property
    def _gradients(self) -> int:
        return FLOAT32 * self.shape.trained // self._sharers

    @property
    def _sharers(self) -> int:
        return self.config.parallelism.sharers

    @property
    def _offloads(self) -> bool:
        return self.config.parallelism.cpu_offload

    @property
    def _width(self) -> int:
        return self.spec.torch_dtype.itemsize
