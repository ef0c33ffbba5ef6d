"""One rank's part of a training step: the forward and backward passes, and the optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from rlexp.batching.micro_batches import MicroBatch
from rlexp.config.schema import TrainConfig
from rlexp.errors import RunError, UsageError
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.routing import Routed
from rlexp.parallel.schedule import run_1f1b
from rlexp.process import heartbeat
from rlexp.training.loss import Loss
from rlexp.training.muon import Muon
from rlexp.training.scored import ScoredBatch
from rlexp.training.shares import Share, ShareResult
from rlexp.types import Progress, TokenLogprobs

MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's. Muon has only the first.


class Trainer:
    def __init__(self, model: LanguageModel, config: TrainConfig) -> None:
        self.model, self._config = model, config
        self.progress = Progress()
        self.is_updating = False  # It stays set if an interrupted step half-updates the weights.
        # These are plain local tensors, so AdamW, being elementwise, is the same under any layout.
        sharding = model.sharding
        self.weights = {
            name: part
            for name, part in sharding.weights().items()
            if sharding.tensors[name].requires_grad and part.numel()
        }
        self.muon = Muon(model, self.weights, config) if config.optimizer == "muon" else None
        self._by_adamw = {
            name: part
            for name, part in self.weights.items()
            if not (self.muon and name in self.muon.weights)
        }
        self.optimizer = model.optimizer(
            [{"params": list(self._by_adamw.values())}],  # As a group, the list may be empty.
            betas=config.betas,
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def train_step(self, share: Share, loss: Loss, lr: float) -> ShareResult:
        """Makes one optimizer step. Every rank calls it, with its replica's share of the batch."""
        self.find_gradients(share, loss)
        return self.apply_gradients(lr)

    def find_gradients(self, share: Share, loss: Loss) -> None:
        """Does the first half of `train_step`, after which the model can still score batches."""
        self._pending = forward_backward(self.model, share, loss), self.model.take_gradients()

    def apply_gradients(self, lr: float) -> ShareResult:
        result, gradients = self._pending
        del self._pending
        norm, (total, faults) = self.model.norm(gradients), self._loss_and_faults(result)
        # These figures are the same on all ranks, so all take the same branch.
        if faults:
            return result
        if norm.isfinite() and math.isfinite(total):
            self._update(gradients, norm, lr)
        else:
            self._skip(total, norm.item())
        update = {"grad_norm": norm.item(), "lr": lr, "skipped_updates": self.progress.skipped}
        return replace(result, update=update)

    def moments(self, moment: str) -> dict[str, Tensor]:
        """Returns one of the MOMENTS of each weight that has it, and makes them if no step has."""
        states = {name: self.optimizer.state[weight] for name, weight in self._by_adamw.items()}
        for name, state in states.items():
            if not state:
                state["step"] = self.weights[name].new_tensor(self.progress.updates)
                state |= {each: torch.zeros_like(self.weights[name]) for each in MOMENTS}
        of_muon = self.muon.momenta if self.muon and moment == MOMENTS[0] else {}
        return {name: state[moment] for name, state in states.items()} | of_muon

    def park_optimizer(self) -> None:
        """Moves the moments to the host. The next update brings them back."""
        self._move_moments(lambda _: torch.device("cpu"))

    def _move_moments(self, device_for: Callable[[Tensor], torch.device]) -> None:
        for weight, state in self.optimizer.state.items():
            state |= {name: state[name].to(device_for(weight)) for name in MOMENTS}
        for name, momentum in self.muon.momenta.items() if self.muon else ():
            momentum.data = momentum.to(device_for(self.weights[name]))

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.weights.items()}

    @contextmanager
    def with_weights(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        """Puts other values in place of the trained weights, and then the same bits back."""
        own, self.is_updating = self.copy_weights(), True
        try:
            self._assign(others)
            yield
        finally:
            self._assign(own)
            self.is_updating = False

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(values[name])

    def _loss_and_faults(self, result: ShareResult) -> list[float]:
        mesh = self.model.mesh
        own = sum(result.terms.get("loss", ())) if mesh.reports else 0
        sums = torch.tensor([own, bool(result.fault)], dtype=torch.float64, device=mesh.device)
        return mesh.world.all_reduce(sums).tolist()

    def _update(self, gradients: dict[str, Tensor], norm: Tensor, lr: float) -> None:
        for name, weight in self.weights.items():
            weight.grad = gradients[name]
        if (limit := self._config.max_grad_norm) is not None:
            torch.nn.utils.clip_grads_with_norm_(self.weights.values(), limit, norm)
        self.optimizer.param_groups[0]["lr"] = lr
        self._move_moments(lambda weight: weight.device)
        self.is_updating = True
        self.optimizer.step()
        if self.muon:
            self.muon.step(gradients, lr)
        for weight in self.weights.values():
            weight.grad = None
        self.progress = Progress(self.progress.updates + 1, self.progress.skipped, 0)
        self.is_updating = False

    def _skip(self, loss: float, norm: float) -> None:
        before = self.progress
        self.progress = Progress(before.updates, before.skipped + 1, before.skipped_in_a_row + 1)
        if self.progress.skipped_in_a_row > self._config.max_skipped_updates:
            raise RunError(
                f"The loss is {loss} and the gradient norm is {norm}. That makes "
                f"{self.progress.skipped_in_a_row} updates in a row that are not finite, more than "
                "train.max_skipped_updates. Try a lower train.lr, or model.dtype=float32."
            )


def forward_backward(model: LanguageModel, share: Share, loss: Loss) -> ShareResult:
    """Runs a share's micro-batches, and leaves their gradients on the model.

    Only the last pipeline stage sees log-probabilities, so the others return an empty result.
    """
    logprobs, terms = [torch.empty(0, device=model.device)], defaultdict[str, list[Tensor]](list)
    faults, routed = list[UsageError](), list[Routed]()

    def forward(micro: MicroBatch, received: Tensor | None) -> Tensor:
        output = model.forward(micro.batch, loss.distribution, received)
        heartbeat.beat()
        if not model.mesh.is_last_stage:
            return output
        routing = model.routers.take()
        if micro.is_filler:
            return 0 * output.sum()
        scored = ScoredBatch(micro.batch, TokenLogprobs(*output))
        if routing:
            scored = replace(scored, balance=routing.balance)
            routed.append(replace(routing, balance=routing.balance.detach()))
        try:
            means = _means(scored, loss, share.denominators)
        except UsageError as fault:
            # Leaving now would strand the other ranks in a collective, and nothing could be saved.
            faults.append(fault)
            return 0 * output.sum()
        logprobs.append(loss.reported(scored.logprobs).detach())
        for name, value in means.items():
            terms[name].append(value.detach())
        return means["loss"]

    def run(queue: Sequence[MicroBatch]) -> None:
        run_1f1b(
            model.mesh.pp,
            len(queue),
            forward=lambda index, received: forward(queue[index], received),
            blank_input=lambda index: model.blank_input(queue[index].batch),
        )

    with model.showing(share.encoded, share.learning), model.scoring():
        with torch.enable_grad():
            run(share.with_backward)
        with torch.no_grad():
            run(share.forward_only)
    # Values are read back only now, so that no pass waits for the device.
    fetched = {name: torch.stack(values).tolist() for name, values in terms.items()}
    result = ShareResult(torch.cat(logprobs).cpu().numpy(), fetched, fault=next(iter(faults), None))
    if not (total := Routed.joined(routed)):
        return result
    return replace(result, load=total.load.cpu().numpy(), flips=total.flips.cpu().numpy())


def _means(scored: ScoredBatch, loss: Loss, denominators: Mapping[str, int]) -> dict[str, Tensor]:
    """Returns what one micro-batch adds to each of the batch's means, and to its `loss`."""
    means = {name: sums / max(denominators[name], 1) for name, sums in loss.compute(scored).items()}
    weighted = [weight * means[name] for name, weight in loss.weights.items()]
    total = torch.stack(weighted).sum() if weighted else scored.logprobs.sampled.new_zeros(())
    return means | {"loss": total}
