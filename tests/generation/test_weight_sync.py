"""Both sides of a weight update, on threads. runtime/test_generators.py runs them on Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from rlexp.episodes.sampler import run_episodes, single_turn
from rlexp.errors import RunError
from rlexp.generation.weight_sync.receiver import GeneratorSpec, TorchGenerator
from rlexp.generation.weight_sync.update import SyncPlan, WeightSink, WeightSource
from rlexp.parallel.groups import SingleGroup
from rlexp.types import Distribution, Sampling
from tests import oracle
from tests.ranks import Rig, grpo_loss, worker_spec


def samples_of(worker):
    episodes = [((0, sample), partial(single_turn, (6, 7, 8), 6)) for sample in range(4)]
    with worker.session(Sampling(Distribution(), 6, frozenset())) as session:
        turns = [each.turns[0] for each in run_episodes(episodes, session)]
    return [(turn.ids.tolist(), turn.logprobs.tolist(), turn.version) for turn in turns]


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@pytest.fixture(params=[True, False], ids=["colocated", "apart"])
def sides(request, model_folder, tmp_path):
    spec = worker_spec(model_folder())
    rig = Rig.alone(spec)
    generator = TorchGenerator(
        GeneratorSpec(spec.policy, spec.backend, "cpu", 30, 30), SingleGroup()
    )
    plan = SyncPlan(str(tmp_path / "store"), ["t"], ["g"], request.param, "float32", 40_000, 30)
    rig.worker.start_sender(plan.dtype, plan.bucket_bytes)
    source, sink = together(
        partial(WeightSource, rig.worker.sender, plan, 0), partial(WeightSink, generator, plan, 0)
    )

    def push(version):
        together(partial(source.send, version), partial(sink.receive, forced=False))

    return rig, generator, push


def test_the_generator_samples_as_the_trainer_does_after_each_update(sides):
    rig, generator, push = sides
    for version in range(2):
        push(version)
        assert samples_of(generator) == samples_of(rig.worker)
        rig.train(oracle.random_groups(), grpo_loss(), 1e-2)
        stale, fresh = (samples_of(side)[0][1] for side in (generator, rig.worker))
        assert stale != fresh


def test_the_trainer_fills_ahead_unless_the_generator_reads_its_memory(sides, monkeypatch):
    rig, generator, push = sides
    fill, load, second, ahead = rig.worker.sender.fill, generator._load, threading.Event(), []

    def slow_load(tensors):
        if not ahead:
            ahead.append(second.wait(1))
        load(tensors)

    monkeypatch.setattr(rig.worker.sender, "fill", lambda i: (i and second.set()) or fill(i))
    monkeypatch.setattr(generator, "_load", slow_load)
    push(0)
    assert ahead == [hasattr(generator, "_broadcast")]


def test_a_missing_tensor_is_named_and_the_next_update_is_whole(sides, monkeypatch):
    rig, generator, push = sides
    fill, name = rig.worker.sender.fill, "model.norm.weight"
    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"never received {name}"):
        patch.setattr(rig.worker.sender, "fill", lambda i: [e for e in fill(i) if e.name != name])
        push(0)
    push(0)
    assert samples_of(generator) == samples_of(rig.worker)
