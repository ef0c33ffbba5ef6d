"""How work and memory grow. Operations and bytes are counted, since times are not repeatable."""

import gc
import random
from collections import Counter
from unittest.mock import patch

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlexp.batching.batch import Batch
from rlexp.training.trainer import forward_backward
from rlexp.types import Continuation, Example
from tests import oracle
from tests.commands import small, train
from tests.generation.sampling import PLAIN, REQUESTS
from tests.parallel.parity import assert_matches_stock
from tests.ranks import Rig, grpo_loss, lora_spec, worker_spec


class Census(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.values, self.largest = Counter(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.calls[function.overloadpacket.__name__] += 1
        self.values, self.largest = self.values + sum(sizes), max([self.largest, *sizes])
        return result


def groups(count, size, length=8):
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.choices(range(77), k=count))

    return [
        Example(tokens(20), tuple(Continuation(tokens(length), advantage=1.0) for _ in range(size)))
        for _ in range(count)
    ]


def passes(rig, examples):
    def work(worker, share):
        return forward_backward(worker.model, share, grpo_loss())

    rig.clients.trainer.dispatch(work, Batch.of(examples), grpo_loss(), backward=True)


def census(folder, examples, budget):
    worker = Rig.alone(worker_spec(folder, f"train.micro_batch_tokens={budget}"))
    with Census() as found:
        passes(worker, examples)
    return found


@pytest.mark.parametrize(("count", "size"), [(2, 80), (20, 8)])
def test_ten_times_the_group_or_the_batch_is_at_most_ten_times_the_work(model_folder, count, size):
    few, many = (census(model_folder(), g, 10_000) for g in (groups(2, 8), groups(count, size)))
    assert 4 < many.values / few.values <= 10


def test_memory_follows_the_budget_even_within_one_group(model_folder):
    few, many = (census(model_folder(), groups(1, size), 200) for size in (22, 220))
    assert many.largest <= 1.1 * few.largest


@pytest.mark.slow
def test_a_large_vocabulary_never_holds_all_its_logits(model_folder):
    folder = model_folder(vocab_size=150_000, hidden_size=9, num_hidden_layers=1)
    worker, kept = Rig.alone(worker_spec(folder, "train.micro_batch_tokens=10000")), []
    note = torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.shape) or t, lambda t: t
    )
    with Census() as found, note:
        passes(worker, groups(1, 128, length=64))
    logits = sum(shape.numel() for shape in kept if shape[-1:] == (150_000,))
    assert 0 < max(found.largest, logits) < 8192 * 150_000 / 30


def test_no_pass_or_layer_reads_a_value_back_from_the_device(model_folder):
    def reads(layers, budget):
        fetched, tolist = [], torch.Tensor.tolist
        with patch.object(torch.Tensor, "tolist", lambda t: fetched.append(t) or tolist(t)):
            calls = census(model_folder(layers=layers), groups(6, 4), budget).calls
        return len(fetched) + calls["_local_scalar_dense"] + calls["nonzero"]

    reads(2, 1000), reads(4, 1000)  # saves the models
    assert reads(4, 60) == reads(2, 1000) > 0


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.slow
def test_memory_is_flat_over_500_steps(model_folder, tmp_path):
    sizes = {}

    def note(_self, step, _metrics, _epoch):
        if step in (100, 500):
            sizes[step] = resident()

    short = ("sampling.max_new_tokens=4", "eval.every=0", "train.lr=1e-4", "train.steps=500")
    with patch("rlexp.run.recorder.Commentary.log", note):
        train(tmp_path, *small(model_folder(), *short))
    assert sizes[500] - sizes[100] < 10


@pytest.mark.extra
def test_memory_is_flat_over_20_jobs(model_folder, tmp_path):
    """Each job's weights and optimizer state are 35 MiB."""
    folder, sizes = model_folder(vocab_size=80_000), []
    short = ("sampling.max_new_tokens=2", "eval.every=0", "checkpoint.every=0", "train.steps=1")
    for job in range(20):
        train(tmp_path / str(job), *small(folder, *short))
        sizes.append(resident())
    assert min(sizes[-3:]) - max(sizes[2:5]) < 30


@pytest.mark.slow
def test_compiled_blocks_give_the_same_gradients(model_folder):
    worker = Rig.alone(worker_spec(model_folder(), "train.compile=true"))
    assert_matches_stock(model_folder(), worker.gradients(oracle.random_groups(), grpo_loss()))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@pytest.mark.extra
def test_compiled_blocks_decode_with_the_adapter_as_it_is_trained(model_folder, adapter_folder):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    adapter = adapter_folder(base := model_folder())
    worker = Rig.alone(lora_spec(base, f"adapter.path={adapter}", "train.compile=true"))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for _ in range(2):
            groups = worker.generate(REQUESTS, PLAIN)
            examples = oracle.as_examples(REQUESTS, groups)
            outcome = worker.train(examples, grpo_loss(PLAIN.distribution), 1e-2)
            assert oracle.prob_error(groups, outcome) < 1.0001
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
