"""Collectives through shared memory, and over gloo where ranks share none."""

import platform
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

from rlexp.parallel import shared_memory
from rlexp.parallel.groups import ProcessGroup
from rlexp.runtime.clients import Clients
from tests import oracle
from tests.parallel.parity import assert_matches_stock
from tests.ranks import OpenWorker, Rig, grpo_loss, parse, worker_spec

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 only")


class Trials:
    def __init__(self, group):
        self.group = group

    def against_gloo(self, shape, dtype):
        ours, gloo = self.group, ProcessGroup()
        assert isinstance(ours, shared_memory.SharedMemoryGroup)
        values = torch.randint(50, shape, generator=torch.manual_seed(ours.rank)).to(dtype)
        stacked = gloo.all_gather(values)
        assert torch.equal(ours.all_gather(values), stacked)
        assert torch.equal(ours.all_reduce(values.clone()), gloo.all_reduce(values.clone()))
        ours.reduce_scatter(part := torch.empty_like(values), stacked)
        assert torch.equal(part, values * ours.size)
        # Other tests' ranks use the same folder, so only this process's own files count.
        maps = psutil.Process().memory_maps()
        return {each.path: Path(each.path).exists() for each in maps if "shm/rlexp-" in each.path}

    def wait_in_vain(self):
        group = shared_memory.connect(timeout=timedelta(seconds=0.2))
        if group.rank == 0:
            with pytest.raises(dist.DistError) as error:
                group.all_reduce(torch.ones(1))
            return str(error.value)
        return None


def worker_on_its_own_machine(spec, folder, group):
    with patch.object(shared_memory, "_FOLDER", folder / str(group.rank)):
        (folder / str(group.rank)).mkdir()
        apart = shared_memory.connect()
    assert type(apart) is ProcessGroup
    return OpenWorker(spec, apart)


@pytest.mark.parametrize("layout", ["tp2", "tp3"])
def test_they_give_what_gloo_does_and_leave_no_file(ranks_of, layout):
    ranks = ranks_of(parse(layout).ranks)
    ranks.host(Trials)
    for shape in [(), (0, 3), (7, 5), (3, 200_001)]:
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64):
            exists = ranks.run(partial(Trials.against_gloo, shape=shape, dtype=dtype))
            assert set(exists.values()) == {False}


def test_a_rank_does_not_wait_for_ever(ranks_of):
    ranks_of(2).host(Trials)
    assert "did not come" in ranks_of(2).run(Trials.wait_in_vain)


@pytest.mark.parametrize("layout", ["tp2", "dp2", "cp2", "dp2 tp2"])
def test_ranks_on_different_machines_use_gloo(ranks_of, model_folder, tmp_path, layout):
    spec = replace(worker_spec(model_folder(), layout=parse(layout)), reference=None)
    ranks = ranks_of(parse(layout).ranks)
    ranks.host(partial(worker_on_its_own_machine, spec, tmp_path))
    found = Rig(Clients(ranks)).gradients(oracle.random_groups(), grpo_loss())
    assert_matches_stock(model_folder(), found)
    assert not list(tmp_path.glob("*/*"))
