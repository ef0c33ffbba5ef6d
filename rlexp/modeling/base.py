"""What the trainer and the generator ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlexp.batching.batch import Batch
from rlexp.batching.micro_batches import Batching
from rlexp.batching.packing import PackedBatch, pack_batch
from rlexp.batching.picture_ids import Pictures
from rlexp.files.pictures import Picture
from rlexp.kernels.linear import linear
from rlexp.modeling.caches.graphed import GraphedCache
from rlexp.modeling.context import shard_size
from rlexp.modeling.decoder import Choose, Decoder
from rlexp.modeling.routing import Routers
from rlexp.modeling.vision.features import EncodedPicture, Shown
from rlexp.modeling.vision.tower import Tower, VisionSpec, tower_parameters
from rlexp.parallel.experts import ParallelExperts
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.parallelize import parallelize
from rlexp.parallel.sharding import Tensors
from rlexp.types import Distribution, Tokens


class LanguageModel(ABC):
    """One rank's part of a model. The weights that it trains are float32 in any arithmetic."""

    optimizer: type[torch.optim.AdamW] = torch.optim.AdamW
    experts: type[ParallelExperts] = ParallelExperts
    is_compiled = False
    graphs: GraphedCache | None = None  # kept from one rollout to the next
    uncut_kinds: tuple[str, ...] = ()  # Tensor parallelism leaves these whole in any model.

    def __init__(
        self,
        module: PreTrainedModel,
        mesh: Mesh,
        compute_dtype: torch.dtype,
        whole: Collection[str] = (),
        vision: VisionSpec | None = None,
    ) -> None:
        self.module, self.mesh, self.compute_dtype = module, mesh, compute_dtype
        self.device = mesh.device
        module.eval()  # With dropout, the trainer would not score what was sampled.
        if hasattr(text := module.config.get_text_config(), "output_router_logits"):
            text.output_router_logits = False  # Its own balancing loss would be of the whole pack.
        self.tower = Tower(module, vision, mesh, self.numerics) if vision else None
        self._shown = Shown({})
        self._take_over(module)
        self.routers = Routers(module)
        uncut, apart = {*whole, *self.uncut_kinds}, tower_parameters(module) if vision else set()
        parallelized = parallelize(module, mesh, compute_dtype, uncut, apart, self.experts)
        self.sharding, self._experts = parallelized.sharding, parallelized.experts
        self._root, self._stage = parallelized.root, parallelized.stage

    def batching(self, max_tokens: int | None) -> Batching:
        """Says how batches must be split for this model and its layout."""
        rules = Batching.on(self.device.type, max_tokens, pictures=bool(self.tower))
        return replace(rules, replicas=self.mesh.dp_size, min_count=2 * self.mesh.pp.size - 1)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Surrounds all calls of `forward`, and their backward passes, between two updates."""
        yield
        self._root.reshard_all()

    def encode(self, pictures: Sequence[Picture]) -> list[EncodedPicture]:
        """Runs the vision tower, on this rank alone."""
        assert self.tower or not pictures, "The model was loaded for text alone."
        return list(map(self.tower.encode, pictures)) if self.tower else []

    @contextmanager
    def showing(
        self, encoded: Mapping[int, EncodedPicture], learning: Pictures | None = None
    ) -> Iterator[None]:
        """Surrounds passes whose ids stand for these pictures. See `Tower.showing`."""
        if not encoded:
            yield
            return
        assert self.tower is not None
        with self.tower.showing(encoded, learning) as self._shown:
            try:
                yield
            finally:
                self._shown = Shown({})

    def forward(self, batch: Batch, distribution: Distribution, received: Tensor | None) -> Tensor:
        """Runs this pipeline stage on a micro-batch, given the previous stage's output.

        The last stage returns the fields of TokenLogprobs, [4, tokens]. Any other returns its
        hidden states, with all else that later stages need, [rows, width].
        """
        return self.call(self._forward, batch, distribution, received)

    def call(self, work: Callable[..., Any], *args: Any) -> Any:
        """Runs the work in the model's numerics and through FSDP's root, which gathers weights."""
        with self.numerics():
            return self._root(partial(work, *args))

    def blank_input(self, batch: Batch) -> Tensor:
        """Allocates a buffer to receive the previous pipeline stage's output."""
        return self._blank_input(shard_size(len(self._pack(batch).ids), self.mesh.cp.size))

    def take_gradients(self) -> dict[str, Tensor]:
        """Returns this rank's part of the gradient of all passes since the last call."""
        return self.sharding.take_gradients()

    def norm(self, parts: Tensors) -> Tensor:
        return self.sharding.norm(parts)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """Returns left @ right.mT, by the kernel that suits the model's `numerics`."""
        return linear(left, right) if right.ndim == 2 else left @ right.mT

    def decoding(self) -> AbstractContextManager[None]:
        """Gathers the weights, on all ranks together. Inside, replicas decode independently."""
        return self._root.unsharded()

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.compute_dtype

    def decoding_bytes(self) -> int:
        """Returns the size of the copies of weights that a decoder makes on a GPU."""
        floats = filter(Tensor.is_floating_point, self.module.parameters())
        cast = (p for p in floats if p.dtype != self.compute_dtype)
        others = sum(experts.gathered_bytes() for experts in self._experts)
        return sum(p.numel() for p in cast) * self.compute_dtype.itemsize + others

    @contextmanager
    def decoder(self, prefill_tokens: int, *, graphs: bool = False) -> Iterator[Decoder]:
        """Starts decoding, on all ranks together. No weight may change until it ends."""
        with torch.no_grad(), self._autocast(), ExitStack() as stack:
            for experts in self._experts:
                stack.enter_context(experts.gathered())
            yield stack.enter_context(self._decoder(prefill_tokens, graphs))

    def decode(
        self, prompts: Sequence[Tokens], max_new_tokens: int, choose: Choose, prefill_tokens: int
    ) -> None:
        """Feeds each sequence the tokens that `choose` picks, until it has ended them all."""

        def run(decoder: Decoder) -> None:
            longest = max(map(len, prompts)) + max_new_tokens
            decoder.reserve(len(prompts) * (longest + (decoder.page or 0)), longest)
            ended = decoder.step(dict(enumerate(prompts)), choose)
            while len(ended) < len(prompts):
                ended += decoder.step({}, choose)

        with self.decoder(prefill_tokens) as decoder:
            self.call(run, decoder)

    def _take_over(self, module: PreTrainedModel) -> None:  # noqa: B027 - Doing nothing is right.
        """Replaces those of the model's own functions that this class computes itself."""

    @abstractmethod
    def _forward(self, batch: Batch, distribution: Distribution, received: Tensor | None) -> Tensor:
        """Does the work of `forward`. The usual one is `PackedModel._forward`, in packed.py."""

    @abstractmethod
    def _decoder(self, prefill_tokens: int, graphs: bool) -> AbstractContextManager[Decoder]: ...

    def numerics(self) -> AbstractContextManager[Any]:
        """Returns the context of all of the model's arithmetic."""
        return self._autocast()

    def _autocast(self, *, caches: bool = True) -> torch.autocast:
        """Returns the autocast context, which caches cast weights until the outermost one ends."""
        is_on = self.compute_dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, is_on, caches)

    def _pack(self, batch: Batch) -> PackedBatch:
        return pack_batch(batch, whole=self.routers.balances)  # Every token counts for the balance.

    def _blank_input(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self._stage.width + self.routers.width, device=self.device)
