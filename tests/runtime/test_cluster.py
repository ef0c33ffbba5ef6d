import hashlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import can_mount, command, read_lines, small, train
from tests.runtime.cluster import two_nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unshared(tmp_path_factory):
    return tmp_path_factory.mktemp("unshared")


@pytest.fixture(scope="module")
def on_cluster(model_folder, unshared):
    with two_nodes(cpus=(2, 1), hidden=unshared) as (address, environment):

        def run(folder, *overrides):
            arguments = small(model_folder(), f"cluster.address={address}", *overrides)
            line = command(*arguments, f"hydra.run.dir={folder}")
            return subprocess.run(
                line, env=environment, capture_output=True, text=True, timeout=300
            )

        run.address, run.environment = address, environment
        yield run


def test_trainer_and_generator_on_different_nodes_train_as_one_rank(
    on_cluster, model_folder, tmp_path
):
    """The trainer's two ranks must share a node, and fill the only one that has room for them."""
    layout = ("parallelism=tp2", "backend.colocated=false", "backend.tp_size=1")
    result = on_cluster(tmp_path / "spread", *layout)
    assert result.returncode == 0, result.stderr
    nodes = [line.split(": ") for line in result.stdout.splitlines() if line.startswith("Node")]
    assert [ranks for _, ranks in nodes] == ["trainer ranks 0-1", "generator ranks 0"]
    assert nodes[0][0] != nodes[1][0]

    alone = train(tmp_path / "alone", *small(model_folder()))
    for spread, expected in zip(
        read_lines(tmp_path / "spread/metrics.jsonl")[1:], alone[1:], strict=True
    ):
        assert spread["train/token_mult_prob_error"] < 1.0001
        assert spread["train/reward"] == expected["train/reward"]
        assert spread["train/grad_norm"] == pytest.approx(expected["train/grad_norm"], rel=1e-3)


@pytest.mark.extra
def test_a_trainer_that_fits_one_node_is_not_split_and_the_nodes_check_its_checkpoint(
    on_cluster, tmp_path
):
    layout, folder = ("parallelism=fsdp", "backend.colocated=false"), tmp_path / "run"
    result = on_cluster(folder, *layout, "checkpoint.every=1", "checkpoint.keep=3")
    nodes = [line.split(": ")[1] for line in result.stdout.splitlines() if line.startswith("Node")]
    assert nodes == ["trainer ranks 0-1", "generator ranks 0"], result.stderr

    damaged = next(folder.glob("checkpoints/step_3/optimizer/*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1\2\3\4")
    result = on_cluster(folder, f"resume={folder}")
    assert result.returncode == 0, result.stderr
    assert "does not match its checksum. Using step_2" in result.stderr
    assert "could not check" not in result.stderr


def test_files_that_a_node_does_not_hash_in_time_are_hashed_by_the_driver(on_cluster, tmp_path):
    (file := tmp_path / "file").write_bytes(b"abc")
    script = (
        "import sys; from pathlib import Path; from rlexp.runtime.digests import _on_cluster\n"
        "print(*_on_cluster(sys.argv[1], 1e-3, [Path(sys.argv[2])]))"
    )
    line = [sys.executable, "-c", script, on_cluster.address, file]
    done = subprocess.run(line, env=on_cluster.environment, text=True, capture_output=True)
    assert done.stdout.strip() == hashlib.sha256(b"abc").hexdigest()
    assert "warning: The node" in done.stderr and "timed out" in done.stderr


def test_ranks_get_the_drivers_token_and_no_log_does(on_cluster, tmp_path):
    script = (
        "import os, sys; from rlexp.runtime.launch import *\n"
        "with launch(Placement(1, 'cpu', 1, 60, address=sys.argv[1])) as team:\n"
        "    call = team.trainer.ranks[0].actor.__ray_call__\n"
        "    print(team.trainer.ray.get(call.remote(lambda _: os.environ['HF_TOKEN'])))\n"
        "    print(team.trainer.ray._private.worker._global_node.get_logs_dir_path())"
    )
    line, own = [sys.executable, "-c", script, on_cluster.address], {"HF_TOKEN": "hf_made_up"}
    printed = subprocess.check_output(line, env=on_cluster.environment | own, text=True)
    token, logs = printed.splitlines()
    files = [file for file in Path(logs).rglob("*") if file.is_file()]
    assert token == own["HF_TOKEN"] and files
    assert not any(token.encode() in file.read_bytes() for file in files)


def test_too_few_resources_is_an_error_that_lists_them(on_cluster, tmp_path):
    result = on_cluster(tmp_path / "run", "parallelism.tp_size=3")
    assert result.returncode == 2
    assert "needs 3 CPUs, up to 3 of them on one node" in result.stderr
    assert "2 CPUs, 0 GPUs" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
def test_a_folder_that_a_node_does_not_share_is_noticed_at_the_start(on_cluster, unshared):
    result = on_cluster(unshared / "run", "parallelism=tp2")
    assert (result.returncode, "is not shared with the node" in result.stderr) == (2, True)
