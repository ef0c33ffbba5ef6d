"""Decoding through graphs. On a CPU, a recording of torch's operations stands in for CUDA's."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

from rlexp.errors import UsageError
from rlexp.modeling.caches import graphed, paged, reads
from rlexp.modeling.exact import fusion, operations
from rlexp.runtime.clients import Clients
from rlexp.types import Distribution, Request, Sampling
from tests import oracle
from tests.commands import plan, small
from tests.episodes.parity import PROMPTS, check_against_stock
from tests.episodes.playing import interleaved
from tests.generation.sampling import feeds_of
from tests.ranks import OpenWorker, Rig, grpo_loss, lora_spec, parse, worker_spec

GRAPHS = "backend.cuda_graphs=true"


class Recording(TorchDispatchMode):
    """As in a CUDA graph, a replay runs no Python, and reads and writes the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.addresses = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        crosses = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh")
        assert func.overloadpacket.__name__ not in crosses, "A capture cannot involve the host."
        self.calls.append((call := partial(func, *args, **kwargs or {}), result := call()))
        self.addresses += [(t, t.data_ptr()) for t in tree_leaves(args) if torch.is_tensor(t)]
        return result

    def replay(self, result):
        assert all(tensor.data_ptr() == address for tensor, address in self.addresses)
        for call, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return result


def record(run):
    run()
    with Recording() as recording:
        result = run()
    return partial(recording.replay, result)


@contextmanager
def graphs_by(capture):
    graphs = mock.patch.multiple(graphed, GraphCapture=lambda: capture, COLUMN_STEP=8)
    gathered = mock.patch.object(paged, "read_for", lambda *_: reads.Gathered)
    with graphs, gathered, mock.patch.object(reads, "PAGE", 4):
        yield


class RecordingWorker(OpenWorker):
    captures = 0

    def capture(self, run):
        """A CPU's collectives are Python, so under tp only the padding can be tried."""
        self.captures += 1
        return record(run) if self.model.mesh.tp.size == 1 else run

    @contextmanager
    def session(self, sampling):
        with graphs_by(self.capture), super().session(sampling) as session:
            yield session


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4"])
@pytest.mark.parametrize("limit", ["max_sequences=256", "cache_tokens=150"])
def test_episodes_that_pause_join_and_end_match_stock(model_folder, family, limit):
    with graphs_by(record):
        rig = Rig.alone(worker_spec(model_folder(family), GRAPHS, f"backend.{limit}"))
        check_against_stock(rig, model_folder(family))


@pytest.mark.parametrize("layout", ["tp2", "dp2", "cp2", "pp2"])
def test_they_do_under_every_layout(ranks_of, model_folder, layout):
    spec = worker_spec(model_folder("qwen2"), GRAPHS, layout=parse(layout))
    (workers := ranks_of(2)).host(partial(RecordingWorker, spec))
    check_against_stock(Rig(Clients(workers)), model_folder("qwen2"))


def record_beneath_exact_operations(run):
    """A graph holds what the exact forms and kernels run, so the recording must see just that."""
    run()
    as_they_are = partial(mock.patch.object, operations, "_form_of", lambda operation: operation)
    with (
        mock.patch.object(torch._C, "_DisableTorchDispatch", as_they_are),
        _pop_mode_temporarily() as exact,
        Recording() as recording,
        exact,
    ):
        result = run()
    return fusion.unwatched(partial(recording.replay, result))


def test_exact_numerics_keep_every_bit(model_folder, monkeypatch):
    monkeypatch.setattr(fusion, "_LARGEST", 0)  # No recording sees into a compiled kernel.
    plain, graphed = (
        Rig.alone(lora_spec(model_folder("gemma2"), *more, exact=True)) for more in ((), (GRAPHS,))
    )
    with graphs_by(record_beneath_exact_operations):
        expected, found = (interleaved(rig, PROMPTS, Distribution(0.8)) for rig in (plain, graphed))
    assert np.array_equal(found.ids, expected.ids)
    assert np.array_equal(found.generator_logprobs, expected.generator_logprobs)


def test_the_model_is_called_only_for_each_new_shape(model_folder):
    rig = Rig.alone(worker_spec(model_folder(), GRAPHS))
    feeds, sampling = feeds_of(rig), Sampling(Distribution(), 20, frozenset())
    with graphs_by(record):
        rig.generate([Request((6, 7, 8), (0,), 3)], sampling)
    # After the prompt, there is a trial and a capture at each of 8, 16 and 24 columns.
    assert feeds == [3] + [4] * 2 * 3


def rollouts_around_an_update(rig, count_captures):
    """Returns the captures after each of 3 rollouts, and the last one's mismatch."""
    requests, sampling = [Request((6, 7, 8), (0,), 3)], Sampling(Distribution(), 5, frozenset())
    counts = []
    for _ in range(3):
        rig.train(oracle.random_groups(), grpo_loss(), 0.05)
        groups = rig.generate(requests, sampling)
        counts.append(count_captures())
    scored = rig.measure(oracle.as_examples(requests, groups), grpo_loss())
    return counts, oracle.prob_error(groups, scored)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "spec_of", "kept"),
    [
        ("qwen2", worker_spec, True),
        ("qwen2", lora_spec, True),
        ("mixtral", worker_spec, False),
    ],
)
def test_later_rollouts_replay_the_graphs_on_the_new_weights(
    model_folder, family, spec_of, kept, dtype
):
    rig, capture = (
        Rig.alone(spec_of(model_folder(family), GRAPHS, dtype=dtype)),
        mock.Mock(wraps=record),
    )
    with graphs_by(capture):
        counts, error = rollouts_around_an_update(rig, lambda: capture.call_count)
    assert counts == ([1, 1, 1] if kept else [1, 2, 3])
    assert error < (1.0001 if dtype == "float32" else 1.05)


def test_they_do_where_fsdp_gathers_the_weights_anew(ranks_of, model_folder):
    spec = worker_spec(model_folder("qwen2"), GRAPHS, layout=parse("dp2"))
    (workers := ranks_of(2)).host(partial(RecordingWorker, spec))
    count = partial(workers.run, lambda worker: worker.captures)
    counts, error = rollouts_around_an_update(Rig(Clients(workers)), count)
    assert counts == [1, 1, 1] and error < 1.0001


def test_a_cache_that_has_grown_is_captured_anew(model_folder):
    model = Rig.alone(worker_spec(model_folder())).model

    def logits(graphs):
        """The second turn's prefill reads the keys that the graphs wrote."""
        seen, script = [], iter([9, 9, 9, None, None])

        def choose(_, found):
            seen.append(found)
            return [next(script)]

        with graphs_by(record), model.decoder(99, graphs=graphs) as decoder:
            for size, arrivals in (
                (4, [{0: (6, 7)}, {}]),
                (20, [{}, {}, {0: (6, 7, 9, 9, 9, 8)}]),
            ):
                decoder.reserve(size, size)
                for each in arrivals:
                    decoder.step(each, choose)
        return torch.cat(seen)

    assert torch.allclose(logits(True), logits(False), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "cause"), [("llama", "on the CPU"), ("minimax", "its own cache")]
)
def test_they_are_refused_where_they_would_do_nothing(model_folder, family, cause):
    with pytest.raises(UsageError, match=cause):
        plan(*small(model_folder(family), GRAPHS))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_real_graphs_match_stock(model_folder, monkeypatch, family):
    monkeypatch.setattr(graphed, "COLUMN_STEP", 8)
    rig = Rig.alone(worker_spec(model_folder(family), GRAPHS, device="cuda"))
    check_against_stock(rig, model_folder(family))
