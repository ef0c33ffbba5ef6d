"""How devices are dealt to jobs that run side by side."""

import pytest

from rlexp.runtime.placement import GeneratorLayout, Node, Placement
from rlexp.sweeps.sharing import Allocator, Demand

GIB = 2**30


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("rlexp.sweeps.sharing.machine_bytes", lambda: 64 * GIB)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def job(ranks, device="cuda", memory=0, **more):
    return Demand(Placement(ranks, device, 16, 60, together=ranks, **more), memory * GIB)


def test_each_job_gets_gpus_of_its_own_from_those_that_are_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    jobs = [job(2), job(1), job(1, generator=GeneratorLayout(1, 1, colocated=False))]
    hardware = Allocator([Node("here", 16, 4)], "auto", jobs)
    first = hardware.share(jobs[0], [])
    second = hardware.share(jobs[1], [first])
    assert [s.environment["CUDA_VISIBLE_DEVICES"] for s in (first, second)] == ["4,5", "6"]
    assert hardware.share(jobs[2], [first, second]) is None
    assert hardware.share(jobs[2], [second]).gpus == ["4", "5"]


@pytest.mark.parametrize(
    ("wanted", "each", "at_a_time", "threads"),
    [
        ("auto", job(1, "cpu"), 16, 1),
        ("auto", job(4, "cpu"), 4, 4),
        ("auto", job(1, "cpu", memory=10), 3, 5),
        (8, job(1, "cpu", memory=10), 6, 2),
        (20, job(1, "cpu"), 20, 1),
        (2, job(1), 2, 8),
        (8, job(2), 2, 8),
    ],
)
def test_cores_gpus_and_memory_limit_the_jobs_at_a_time(wanted, each, at_a_time, threads):
    hardware = Allocator([Node("here", 16, 4)], wanted, [each] * 30)
    share = hardware.share(each, [])
    assert (hardware.at_a_time, share.placement.cores) == (at_a_time, threads)
    assert share.environment["OMP_NUM_THREADS"] == str(threads)
    assert hardware.share(each, [share] * at_a_time) is None


def test_on_a_cluster_a_jobs_tensor_parallel_ranks_need_one_node():
    nodes, each = [Node("a", 32, 3), Node("b", 32, 3)], job(2, address="auto")
    hardware = Allocator(nodes, "auto", [each] * 5)
    assert hardware.at_a_time == 2
    assert "CUDA_VISIBLE_DEVICES" not in hardware.share(each, []).environment
