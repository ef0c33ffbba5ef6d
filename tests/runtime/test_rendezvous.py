import ctypes
import os
from functools import partial

import pytest

from rlexp.errors import RunError, WorkerLostError
from rlexp.parallel.nccl_environment import apply_variables, seen_variables
from rlexp.parallel.rendezvous import Rendezvous
from rlexp.runtime.clients import connect_generator
from rlexp.runtime.generator_worker import build_generator
from rlexp.runtime.launch import launch
from rlexp.runtime.worker import TrainerWorker
from tests.commands import plan, small


def test_cumem_is_on_unless_the_user_or_the_node_says_otherwise(monkeypatch):
    def applied(node, chosen):
        monkeypatch.setattr(os, "environ", dict(node))
        apply_variables(chosen)
        return os.environ

    on, off = {"NCCL_CUMEM_ENABLE": "1"}, {"NCCL_CUMEM_ENABLE": "0"}
    assert applied({}, {}) == on
    assert applied({}, off) == applied(off, {}) == applied(on, off) == off
    own = {"NCCL_SOCKET_IFNAME": "ib0"}
    assert applied(own, {"NCCL_SOCKET_IFNAME": "eth0"}) == own | on


def test_a_peer_that_never_joins_is_named(tmp_path):
    rendezvous = Rendezvous(
        str(tmp_path / "store"), "weight update", ["us", "generator rank 3"], 0.2
    )
    with pytest.raises(WorkerLostError, match="^generator rank 3 did not join .* 0.2 seconds"):
        rendezvous.join(0)


def turn_cumem_off(_host):
    """As an extension would, behind the back of os.environ."""
    assert seen_variables() == {"NCCL_CUMEM_ENABLE": "1", "NCCL_ALGO": "Ring"}
    ctypes.CDLL(None).setenv(b"NCCL_CUMEM_ENABLE", b"0", 1)


@pytest.mark.slow
def test_a_differing_nccl_variable_is_named_with_its_ranks(model_folder, monkeypatch):
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    found = plan(*small(model_folder(), "backend.colocated=false"))
    with launch(found.placement) as team:
        team.trainer.host(partial(TrainerWorker, found.worker_spec))
        team.generator.host(partial(build_generator, found.generator_spec))
        team.trainer.ray.get(team.generator.ranks[0].actor.__ray_call__.remote(turn_cumem_off))
        message = "NCCL_CUMEM_ENABLE is '1' on trainer rank 0, but '0' on generator rank 0"
        with pytest.raises(RunError, match=message):
            connect_generator(team, found.placement.generator, found.generator_spec)
