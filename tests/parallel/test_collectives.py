"""Large layouts in bfloat16, one rank after another, on torch's fake process group."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlexp.batching.batch import Batch
from rlexp.generation.weight_sync.buckets import plan_buckets
from rlexp.modeling.recurrent import layers
from rlexp.parallel.groups import ProcessGroup
from rlexp.runtime.worker import TrainerWorker
from rlexp.training.shares import BatchSplit
from tests import oracle
from tests.parallel.replay import Call, contents, stuck_ranks, transfers
from tests.ranks import grpo_loss, parse, worker_spec


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            group = next(each for each in args if isinstance(each, torch.ScriptObject))
            members = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(group)))
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            self.log.append([Call(function.overloadpacket.__name__, members, contents(*tensors))])
        return function(*args, **kwargs or {})

    def note_all_to_all(self, group, rows, sent, received):
        """Leaves out the counts of rows, which follow from other ranks' data."""
        members = tuple(dist.get_process_group_ranks(group.handle))
        self.log.append([Call("all-to-all", members, contents(rows[:0]))])
        return rows.new_zeros(sum(received), *rows.shape[1:])

    def note_transfers(self, group, send=None, receive=None):
        ranks = dist.get_process_group_ranks(group.handle)
        self.log.append(transfers(dist.get_rank(), send, receive, ranks.__getitem__))
        if receive:
            receive[0].detach().zero_()  # Routes arrive in it, and must name real experts.


@pytest.fixture
def logs_of(model_folder, monkeypatch):
    """Returns every rank's calls in one update on rows of differing lengths."""
    monkeypatch.setattr("rlexp.parallel.fsdp._gather_dtype", lambda _, dtype: dtype)

    def record(spec, rank, examples):
        dist.init_process_group(
            "fake", store=FakeStore(), rank=rank, world_size=spec.parallelism.ranks
        )
        try:
            worker, recorder = TrainerWorker(spec, ProcessGroup()), Recorder()
            monkeypatch.setattr(
                ProcessGroup, "send_recv", lambda *a, **k: recorder.note_transfers(*a, **k)
            )
            monkeypatch.setattr(ProcessGroup, "all_to_all", lambda *a: recorder.note_all_to_all(*a))
            batching, replicas = worker.describe(worker.trainer.model)
            shares = list(
                BatchSplit(Batch.of(examples), grpo_loss(), batching, backward=True).shares()
            )
            with recorder:
                worker.trainer.train_step(shares[replicas.of_rank(rank)], grpo_loss(), 1e-3)
            return recorder.log
        finally:
            dist.destroy_process_group()

    def logs(layout, batches=2, family="qwen3"):
        spec = worker_spec(model_folder(family), layout=parse(layout), dtype="bfloat16")
        examples = [each for seed in range(batches) for each in oracle.random_groups(seed)]
        return [
            record(replace(spec, reference=None), r, examples)
            for r in range(spec.parallelism.ranks)
        ]

    return logs


@pytest.mark.parametrize(
    "name", ["dp4 tp2", pytest.param("dp4 sh2 cp2 pp2 tp4", marks=pytest.mark.slow)]
)
def test_all_ranks_make_matching_calls(logs_of, name):
    logs = logs_of(name)
    assert stuck_ranks(logs) == {}
    for log in logs:
        gathered = {
            c.contents[0][1] for (c, *_) in filter(None, log) if c.kind == "_allgather_base_"
        }
        assert torch.bfloat16 in gathered
    (call, *_), *rest = filter(None, logs[-1])
    assert stuck_ranks([*logs[:-1], rest])
    assert stuck_ranks([*logs[:-1], [[call._replace(contents=())], *rest]])


@pytest.mark.parametrize(
    "name", ["dp4 ep2", pytest.param("dp8 ep4 cp2 pp2 tp2", marks=pytest.mark.slow)]
)
def test_all_ranks_make_matching_calls_with_experts_and_recurrent_layers(logs_of, name):
    logs = logs_of(name, family="qwen3_next")
    assert stuck_ranks(logs) == {}
    assert all(any(c.kind == "all-to-all" for calls in log for c in calls) for log in logs)


def test_rates_of_decay_stay_in_float32_where_matrices_travel_in_bfloat16(logs_of, monkeypatch):
    seen, scan = [], layers.scan

    def noting(recurrence, *inputs):
        mixer = recurrence.name[0]
        seen.append((mixer.A_log.dtype, mixer.dt_bias.dtype))
        return scan(recurrence, *inputs)

    monkeypatch.setattr(layers, "scan", noting)
    log, _ = logs_of("dp2", family="qwen3_5")
    assert set(seen) == {(torch.float32, torch.float32)}
    sizes = Counter()
    for call in (c for (c, *_) in filter(None, log) if c.kind == "_allgather_base_"):
        sizes[call.contents[0][1]] += 1
    assert sizes[torch.bfloat16] > sizes[torch.float32]

    catalogue = {n: torch.zeros(4, requires_grad=True) for n in ("mixer.A_log", "mixer.in.weight")}
    (bucket,) = plan_buckets(catalogue, torch.bfloat16, 2**20)
    assert [entry.dtype for entry in bucket] == [torch.float32, torch.bfloat16]


def test_copies_of_the_weights_meet_once_an_update_however_many_passes_it_has(logs_of):
    def crossings(log):
        """Counts rank 0's calls by whether they leave ranks 0 and 1, which hold one copy."""
        return Counter(max(call.members) > 1 for calls in log for call in calls)

    few, many = (crossings(logs_of("dp4 sh2", batches)[0]) for batches in (1, 3))
    assert many[False] > 2 * few[False]
    assert many[True] == few[True] == 3  # These are the gradients, their norm and the loss.
