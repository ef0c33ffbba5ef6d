"""rlexp's engine for vLLM's weight-transfer API.

vLLM's own engines are for CUDA only, and do not say what became of each tensor. This one takes
tensors that have arrived and been checked, and accounts for every one of them and every parameter.
"""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from rlexp.generation.weight_sync.buckets import checksum
from rlexp.generation.weight_sync.receiver import refuse_if_any
from rlexp.parallel.groups import Group

TRANSPORT = "rlexp"


@dataclass
class _Setup:
    group: Group  # the engine's tensor-parallel ranks


@dataclass
class _Delivery:
    tensors: dict[str, Tensor]
    twins: dict[str, Tensor]  # second names of tied weights, which vLLM may well ignore


class _AccountingEngine(WeightTransferEngine):
    init_info_cls, update_info_cls = _Setup, _Delivery

    def init_transfer_engine(self, init_info: _Setup) -> None:
        self._group = init_info.group

    def start_weight_update(self) -> None:
        # These are keyed by vLLM's parameter names. One may fuse several of ours, as for q, k, v.
        self._sizes, self._sums = Counter[str](), Counter[str]()
        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: _Delivery) -> None:
        for name, tensor in (update_info.tensors | update_info.twins).items():
            # vLLM holds on to a tensor until its layer is complete, and the bucket is reused.
            loaded = self.model.load_weights([(name, tensor.clone())])
            if not loaded and name in update_info.tensors:
                refuse_if_any([name], "vLLM ignored")
            for parameter in map(_unwrapped, loaded):
                self._sizes[parameter] += tensor.numel()
                self._sums[parameter] += int(checksum(tensor))

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        parameters = {_unwrapped(name): p for name, p in self.model.named_parameters()}
        refuse_if_any(parameters.keys() - self._sizes.keys(), "vLLM got nothing for its")
        refuse_if_any(self._differing(parameters), "vLLM holds other values than were sent for its")

    def shutdown(self) -> None:
        """Does nothing, since there are no resources to release."""

    def _differing(self, parameters: dict[str, Tensor]) -> list[str]:
        """Names the weights whose checksums are wrong. It skips repacked, cast or uneven ones."""
        own = {name: (p.numel(), int(checksum(p))) for name, p in parameters.items()}
        ranks, differing = self._group.all_gather_object(own), []
        for name, parameter in parameters.items():
            if (
                not name.endswith((".weight", ".bias"))
                or parameter.dtype != self.model_config.dtype
            ):
                continue
            together = tuple(map(sum, zip(*(rank[name] for rank in ranks), strict=True)))
            for size, total in (own[name], together):  # replicated, or cut
                if size == self._sizes[name] and (total - self._sums[name]) % 2**32:
                    differing.append(name)
                    break
        return differing


def _unwrapped(name: str) -> str:
    """Removes the wrapper that vLLM's adapters add to some layers' names."""
    return name.replace(".base_layer.", ".")


WeightTransferEngineFactory.register_engine(TRANSPORT, _AccountingEngine)
