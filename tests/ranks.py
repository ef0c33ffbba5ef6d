"""Builds ranks for tests, drives them through the real clients, and looks inside them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from benchmarks.gpu_check.sharing import enough_gpus
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.batching.batch import Batch
from rlexp.config.schema import ParallelismConfig
from rlexp.doctor.worker import InspectedWorker
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.source import read_config
from rlexp.parallel.groups import SingleGroup
from rlexp.parallel.threads import on_threads, results_of
from rlexp.plan.adapters import plan_adapter, with_peft_folder
from rlexp.plan.compose import compose_config
from rlexp.plan.models import in_four_bits
from rlexp.runtime.clients import Clients
from rlexp.runtime.launch import launch
from rlexp.runtime.placement import Placement
from rlexp.runtime.worker import WorkerSpec
from rlexp.runtime.worker_group import LocalWorkerGroup, WorkerGroup
from rlexp.types import Distribution

_COMPOSING = threading.Lock()  # Hydra is a singleton, and ranks may be threads


@cache
def settings(*overrides):
    with _COMPOSING:
        return compose_config(overrides)


@contextmanager
def start_ranks(count, device="cpu"):
    placement = Placement(count, device, cores=1, timeout=120)
    with enough_gpus(count * (device == "cuda")), launch(placement) as team:
        yield team


def parse(layout):
    """Reads a layout such as "dp2 tp2" or "tp2 cuda". "sh2" is a shard_size of 2."""
    sizes = {part[:2]: int(part[2:]) for part in layout.split() if part != "cuda"}
    shard_size = sizes.pop("sh", None)
    return replace(ParallelismConfig.of(**sizes), shard_size=shard_size)


def layout_overrides(layout):
    keys = ("tp_size", "cp_size", "pp_size", "ep_size", "world_size", "shard_size")
    return [f"parallelism.{key}={getattr(parse(layout), key) or 'null'}" for key in keys]


def grpo_loss(distribution=None):
    return PolicyLoss(settings().algorithm, distribution or Distribution())


def worker_spec(folder, *overrides, device="cpu", layout=None, **model):
    config = settings("train.micro_batch_tokens=30", *overrides)
    policy, layout = ModelSpec(folder, **{"packed": True} | model), layout or config.parallelism
    return WorkerSpec(policy, policy, config.train, config.backend, layout, device)


def lora_spec(folder, *overrides, **options):
    """A worker's spec with the adapter that the overrides describe."""
    spec = worker_spec(folder, *overrides, "adapter=lora", **options)
    config = with_peft_folder(settings(f"model.name={folder}", "adapter=lora", *overrides))
    model = read_config(folder, trust_remote_code=False)
    policy = replace(spec.policy, adapter=plan_adapter(config, spec.policy, model))
    policy = in_four_bits(config, policy, model)
    return replace(spec, policy=policy, reference=policy)


class OpenWorker(InspectedWorker):
    """Given more ranks than its layout has, it is tensor-parallel over all of them."""

    def __init__(self, spec, group):
        if spec.parallelism.ranks != group.size:
            spec = replace(spec, parallelism=ParallelismConfig.of(tp=group.size))
        super().__init__(spec, group)
        self.model, self.sharding = self.trainer.model, self.trainer.model.sharding

    def whole_gradients(self):
        return self._whole_tensors(self._gradients)

    def weights(self):
        return self._whole_tensors(self.sharding.weights())

    def state(self):
        """The whole weights and optimizer moments."""
        parts = [self.trainer.moments(moment) for moment in ("exp_avg", "exp_avg_sq")]
        return [self.weights(), *map(self._whole_tensors, parts)]

    def replicas_agree(self):
        """Whether every rank's copy of every weight has its owner's bits."""
        whole, parts = self.weights(), self.sharding.weights()
        shards = {name: self.sharding.shards[name] for name in parts.keys() & whole.keys()}
        agree = all(torch.equal(s.held_part(whole[n]), parts[n].cpu()) for n, s in shards.items())
        return all(self.model.mesh.world.all_gather_object(agree))

    def held_bytes(self):
        """Of weights and optimizer state, on the rank that has most."""
        state = [t for each in self.trainer.optimizer.state.values() for t in each.values()]
        weights = [getattr(p, "_local_tensor", p) for p in self.model.module.parameters()]
        return self._most([*weights, *self.trainer.weights.values(), *state])

    def saved_bytes(self, share, loss):
        """Counts the activations kept for the backward passes, on the rank that has most."""
        saved, weights = [], set()

        def note(tensor):
            parameters = (getattr(p, "_local_tensor", p) for p in self.model.module.parameters())
            weights.update(p.untyped_storage().data_ptr() for p in parameters)
            if tensor.untyped_storage().data_ptr() not in weights:
                saved.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = self.keep_gradients(share, loss)
        assert saved
        return replace(result, update={"saved_bytes": self._most(saved)})

    def _most(self, tensors):
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        return max(self.model.mesh.world.all_gather_object(sum(sizes.values())))

    def _whole_tensors(self, parts):
        trained = [name for name, t in self.sharding.catalogue.items() if t.requires_grad]
        return {name: self.sharding.whole(name, parts).cpu() for name in trained}


class ThreadWorkerGroup(WorkerGroup):
    """Tensor-parallel ranks on threads, which start at once."""

    def __init__(self, spec, size):
        self._workers = on_threads(size, partial(OpenWorker, spec), in_turn=True)
        self._threads = [ThreadPoolExecutor(1) for _ in range(size)]  # A session keeps its thread.

    @property
    def size(self):
        return len(self._workers)

    def scatter(self, work, shares, replicas, activity):
        shares, mail = list(shares), self._workers[0].model.mesh.world._mail
        calls = [partial(work, w, shares[replicas.of_rank(r)]) for r, w in enumerate(self._workers)]
        pairs = zip(self._threads, calls, strict=True)
        results = results_of([own.submit(mail.attend, call, in_turn=True) for own, call in pairs])
        return [results[rank] for rank in replicas.reporters]


@dataclass(frozen=True)
class Outcome:
    metrics: dict
    logprobs: list  # a tuple for each sequence


@dataclass(frozen=True)
class Generated:
    """A completion in tuples, which compare by value."""

    ids: tuple
    logprobs: tuple
    kept: tuple | None
    truncated: bool
    version: int


def tuples(batch, column):
    if column is None:
        return [None] * len(batch.lengths)
    return [tuple(values.tolist()) for values in batch.by_sequence(column)]


class Rig:
    """The clients of some ranks, behind calls that take examples and return tuples."""

    def __init__(self, clients):
        self.clients = clients

    @classmethod
    def alone(cls, spec):
        rig = cls(Clients(LocalWorkerGroup(worker := OpenWorker(spec, SingleGroup()))))
        rig.worker, rig.model = worker, worker.model
        return rig

    @classmethod
    def on_threads(cls, spec, tp_size):
        return cls(Clients(ThreadWorkerGroup(spec, tp_size)))

    @classmethod
    def on(cls, workers, spec):
        workers.host(partial(OpenWorker, spec))
        return cls(Clients(workers))

    def generate(self, requests, sampling):
        batch = self.clients.generator.generate(requests, sampling)
        columns = (tuples(batch, c) for c in (batch.ids, batch.generator_logprobs, batch.kept))
        versions = map(min, tuples(batch, batch.weight_versions))
        completions = list(map(Generated, *columns, batch.truncated.tolist(), versions))
        return [completions[group.start : group.stop] for group in batch.groups]

    def train(self, examples, loss, lr):
        return self._outcome(examples, lambda batch: self.clients.trainer.train(batch, loss, lr))

    def measure(self, examples, loss):
        return self._outcome(examples, lambda batch: self.clients.trainer.measure(batch, loss))

    def score_reference(self, examples, distribution):
        batch = Batch.of(examples)
        return tuples(batch, self.clients.reference.logprobs(batch, distribution))

    def gradients(self, examples, loss):
        """Returns the outcome, every parameter's whole gradient, and the norm."""
        outcome = self._passes(OpenWorker.keep_gradients, examples, loss)
        return outcome, self.ask(OpenWorker.whole_gradients), outcome.metrics.pop("grad_norm")

    def saved_bytes(self, examples):
        return self._passes(OpenWorker.saved_bytes, examples, grpo_loss()).metrics["saved_bytes"]

    def ask(self, work):
        return self.clients.workers.run(work)

    def weights(self):
        return self.ask(OpenWorker.weights)

    def state(self):
        return self.ask(OpenWorker.state)

    def replicas_agree(self):
        return self.ask(OpenWorker.replicas_agree)

    def held_bytes(self):
        return self.ask(OpenWorker.held_bytes)

    def digest(self):
        return self.clients.trainer.digest()

    def save(self, folder):
        return self.clients.trainer.save(folder)

    def restore(self, checkpoint):
        self.clients.trainer.restore(checkpoint)

    def _passes(self, work, examples, loss):
        dispatch = partial(self.clients.trainer.dispatch, partial(work, loss=loss), backward=True)
        return self._outcome(examples, lambda batch: dispatch(batch, loss))

    def _outcome(self, examples, submit):
        batch = examples if isinstance(examples, Batch) else Batch.of(examples)
        result = submit(batch)
        return Outcome(result.metrics, tuples(batch, result.logprobs))


def on_ranks(ranks_of, layout, spec):
    sizes, device = parse(layout), "cuda" if "cuda" in layout else "cpu"
    return Rig.on(ranks_of(sizes.ranks, device), replace(spec, parallelism=sizes, device=device))
