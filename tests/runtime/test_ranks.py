"""What a rank starts with, and how the driver tells its progress from a hang."""

import os
import site
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from rlexp.errors import WorkerLostError
from rlexp.parallel.rendezvous import Rendezvous
from rlexp.process import heartbeat
from rlexp.runtime import environment, host, ray_group, ray_session
from rlexp.runtime.host import Host
from rlexp.runtime.launch import launch
from rlexp.runtime.placement import Placement


def test_a_rank_takes_the_drivers_variables_but_keeps_its_nodes_paths(monkeypatch):
    driver = {"HF_TOKEN": "hf_secret", "HF_HOME": "/driver", "VLLM_X": "1", "VLLM_HOST_IP": "a"}
    monkeypatch.setattr(os, "environ", driver | {"AWS_KEY": "b"})
    sent = environment.drivers_variables()
    assert "hf_secret" not in f"{sent} {[sent]}"
    for node, home in (({}, "/driver"), ({"HF_HOME": "/node", "HF_TOKEN": "old"}, "/node")):
        monkeypatch.setattr(os, "environ", node)
        environment.adopt(sent)
        assert node == {"HF_TOKEN": "hf_secret", "HF_HOME": home, "VLLM_X": "1"}


def test_on_cuda_objects_still_go_over_gloo(monkeypatch, tmp_path):
    chosen = []
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: chosen.append(backend))
    host.Host().join(Rendezvous(str(tmp_path / "store"), "trainer", ["us"], 5), 0, "cuda")
    assert dist.BackendConfig(chosen[0]).get_device_backend_map() == {"cpu": "gloo", "cuda": "nccl"}


@pytest.mark.parametrize(
    "text",
    [
        "transport/nvls.cc:254 Failed to bind NVLink SHARP (NVLS) Multicast memory",
        "NCCL error: unhandled cuda error",
    ],
)
def test_an_nvls_failure_is_named_with_its_cure_even_behind_its_echo(text):
    failures = {"trainer rank 0": dist.DistError("closed"), "trainer rank 1": RuntimeError(text)}
    error = ray_group.RayWorkerGroup(SimpleNamespace(), [], 1)._diagnosis(failures, [])
    assert str(error).startswith("trainer rank 1 failed") and "NCCL_NVLS_ENABLE=0" in str(error)


def work_for_three_seconds(_worker, beats):
    for _ in range(30):
        time.sleep(0.1)
        if beats:
            heartbeat.beat()


def gpu_and_user_folder(*_):
    """Ray's own Python helpers start with the environment of the rank's parent."""
    ask = [sys.executable, "-c", "import site; print(site.getuserbase(), end='')"]
    folder = subprocess.check_output(ask, env=psutil.Process().parent().environ(), text=True)
    return os.environ["CUDA_VISIBLE_DEVICES"], folder


class Loner(host.Host):
    _hosted = None

    def join(self, rendezvous, rank, device):
        """Joins no group, since the GPUs are made up."""


@pytest.fixture(scope="module")
def ranks():
    """Two ranks that Ray gives a GPU each, and is told not to confine to it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
        patch.setattr("rlexp.runtime.launch.Host", Loner)
        with launch(Placement(2, "cuda", cores=1, timeout=60)) as team:
            yield team.trainer


@pytest.mark.slow
def test_each_rank_sees_its_own_gpu_and_the_users_packages(ranks):
    found = ranks.finish(ranks.submit(gpu_and_user_folder))
    assert sorted(found) == [("4", site.getuserbase()), ("6", site.getuserbase())]


@pytest.mark.slow
def test_the_timeout_counts_from_the_last_progress(ranks, monkeypatch):
    monkeypatch.setattr(ray_group, "_GRACE", 0)
    ranks.finish({r.actor.report_progress.remote(ranks.pulse, 0.1): r.name for r in ranks.ranks})
    impatient = replace(ranks, timeout=1.5)
    impatient.run(lambda worker: work_for_three_seconds(worker, beats=True))
    with pytest.raises(WorkerLostError, match="within 1.5 seconds of the last progress"):
        impatient.run(lambda worker: work_for_three_seconds(worker, beats=False))


@pytest.mark.slow
@pytest.mark.usefixtures("ranks")
def test_under_uv_run_ray_uploads_nothing(monkeypatch):
    ray, hook = sys.modules["ray"], "ray._private.runtime_env.uv_runtime_env_hook"
    monkeypatch.setattr(f"{hook}._get_uv_run_cmdline", lambda: ["uv", "run", "rlexp"])
    monkeypatch.setattr(f"{hook}.hook", lambda _: {"working_dir": "."})
    modify, seen = ray._private.worker._maybe_modify_runtime_env, []
    monkeypatch.setattr(ray, "init", lambda **_: seen.append(modify(None, False)))
    ray_session._connect(ray)
    assert seen == [None] and modify(None, False) == {"working_dir": "."}


def test_a_rank_that_shares_its_gpu_with_a_reward_model_keeps_no_cached_memory(monkeypatch):
    host, events = Host(), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    host._hosted = None
    for prepare in (lambda: None, host.share_device):
        prepare()
        host.execute(lambda *_: events.append("trained"), None, "train", answers=False)
    assert events == ["trained", "trained", "freed"]
