"""A generator with ranks of its own that runs beside the trainer, against one that takes turns."""

import os
import random
import signal
import time
from collections import Counter

import pytest

from rlexp.errors import RunError
from rlexp.rollouts.records import TRAINING
from rlexp.runtime import generator_session
from rlexp.runtime.generator_session import OnDemandSession
from rlexp.runtime.trainer_client import TrainerClient
from rlexp.runtime.weight_sync_client import RemoteWeightSyncClient
from tests.commands import at_gates, read_lines, status, to_last_rank, train, watch
from tests.episodes.playing import AGENTS
from tests.runtime.refits import EVEN
from tests.staleness.runs import PAUSING, SLOW, evidence, stale

APART = "backend.colocated=false"


@pytest.fixture(scope="module")
def in_turn(model_folder, tmp_path_factory):
    train(run := tmp_path_factory.mktemp("in_turn"), *stale(model_folder()))
    return evidence(run)


@pytest.fixture
def delay(monkeypatch):
    """Returns a function that has both sides' ranks sleep at random before their work."""
    send, update = generator_session._send, TrainerClient.train

    def sleep_on(workers, most):
        seconds = random.uniform(0, most)
        workers.submit(lambda *_: time.sleep(seconds))

    def late_send(workers, *arguments):
        sleep_on(workers, 0.05)
        return send(workers, *arguments)

    def late_update(self, *arguments):
        sleep_on(self._workers, 0.5)
        return update(self, *arguments)

    def start():
        monkeypatch.setattr(generator_session, "_send", late_send)
        monkeypatch.setattr(TrainerClient, "train", late_update)

    return start


@pytest.mark.extra
def test_delays_change_no_bit_and_a_free_replica_takes_the_work(
    model_folder, in_turn, delay, tmp_path, monkeypatch
):
    """The first replica does not answer while any group waits, so it samples one of each three."""
    delay()
    given, sessions, send, place = Counter(), [], generator_session._send, OnDemandSession._place

    def noting_place(self):
        sessions.append(self)
        place(self)

    def held_send(workers, layout, orders, passes):
        name, session = workers.names[0], sessions[-1]
        given.update(name for turn in orders[0][0] if turn.key[1] == TRAINING)
        replies = send(workers, layout, orders, passes)
        while name == "generator rank 0" and session._waiting:
            time.sleep(0.01)
        return replies

    monkeypatch.setattr(OnDemandSession, "_place", noting_place)
    monkeypatch.setattr(generator_session, "_send", held_send)
    layout = "backend.replicas=2", "backend.max_sequences=4", "parallelism=tp2", "backend.tp_size=1"
    metrics = train(tmp_path, *stale(model_folder(), APART, SLOW, *layout))
    assert evidence(tmp_path) == in_turn
    assert given == {"generator rank 0": 8 * 4, "generator rank 1": 8 * 8}
    assert all(0 <= step["timing/generator_idle"] < step["timing/step"] for step in metrics[1:])


@pytest.mark.extra
def test_overlapped_episodes_with_an_adapter_are_those_played_in_turn(
    model_folder, delay, tmp_path
):
    chosen = f"environment.dialogue={AGENTS}:Chatter", "adapter=lora", "algorithm.kl_coef=0.1", SLOW
    chosen += "sampling.max_new_tokens=40", "sampling.stop=[e,t,a,o,i,n,s,r]", "algorithm=dapo"
    chosen += "algorithm.mask_truncated=false", "train.minibatches=2", "train.steps=5"
    metrics = train(tmp_path / "a", *stale(model_folder(), *chosen))
    assert all(step["train/turns"] > 1 and step["train/grad_norm"] > 0 for step in metrics[1:])
    delay()
    layout = APART, "backend.replicas=2", "backend.max_sequences=4"
    train(tmp_path / "b", *stale(model_folder(), *chosen, *layout))
    assert evidence(tmp_path / "b") == evidence(tmp_path / "a")


@pytest.mark.slow
def test_a_skipped_update_is_caught_and_the_run_resumes(
    model_folder, in_turn, tmp_path, monkeypatch
):
    pushes, push = [], RemoteWeightSyncClient.push

    def all_but_step_3s(self):
        pushes.append(self)
        return (None) if len(pushes) == 4 else push(self)

    monkeypatch.setattr(RemoteWeightSyncClient, "push", all_but_step_3s)
    with pytest.raises(RunError, match="version 1, .* version 2: a weight update was skipped"):
        train(tmp_path, *stale(model_folder(), APART))
    assert status(tmp_path)["step"] == 2
    train(tmp_path, f"resume={tmp_path}", "backend.colocated=true")
    assert evidence(tmp_path) == in_turn


@pytest.mark.slow
def test_a_dead_generator_and_a_killed_driver_change_no_bit(
    model_folder, in_turn, tmp_path, monkeypatch
):
    (gates := tmp_path / "gates").mkdir()
    monkeypatch.setenv("PAUSE", str(gates))
    run = tmp_path / "run"
    actions = {2: to_last_rank(signal.SIGKILL), 6: lambda p: os.killpg(p.pid, signal.SIGKILL)}
    chosen = APART, PAUSING, "checkpoint.every=4", f"hydra.run.dir={run}"
    result = watch(stale(model_folder(), *chosen), tmp_path / "log", at_gates(gates, actions))
    assert (result.code, actions, result.left) == (-signal.SIGKILL, {}, []), result.output
    assert "generator rank 0 died" in result.output and "Restarting from step_" in result.output
    train(run, f"resume={run}", "backend.colocated=true")
    assert evidence(run) == in_turn


@pytest.mark.vllm
@pytest.mark.parametrize(
    "where",
    [
        pytest.param(f"{APART} adapter=lora backend.merge_adapter=false", id="apart"),
        pytest.param("backend.colocated=true", id="colocated", marks=pytest.mark.extra),
    ],
)
def test_vllm_agrees_with_the_trainer_at_equal_weights(model_folder, tmp_path, where):
    chosen = "backend=vllm", "numerics=fast", *where.split()
    metrics = train(tmp_path, *stale(model_folder(**EVEN), *chosen))
    assert all(step["train/token_mult_prob_error"] < 1.0001 for step in metrics[1:])
    assert all(step["train/stale_prob_error"] > 1.001 for step in metrics[2:])
    versions = {s["step"]: s["weight_version"] for s in read_lines(tmp_path / "samples.jsonl")}
    assert versions == {1: 0, 2: 0, 3: 0, 4: 1, 5: 2, 6: 3}
