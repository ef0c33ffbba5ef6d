"""Budgets at real models' shapes in bfloat16. Fake tensors have sizes, and take no memory."""

import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import config_of
from rlexp.batching.batch import Batch
from rlexp.config.schema import ParallelismConfig
from rlexp.kernels import copies
from rlexp.modeling import fused_layers
from rlexp.modeling.caches import paged, reads
from rlexp.modeling.loading import ModelSpec, checkpoint_activations, skeleton, wrap
from rlexp.parallel.groups import SingleGroup
from rlexp.parallel.mesh import Mesh
from rlexp.plan.memory.estimate import GIB
from rlexp.types import Continuation, Distribution, Example

pytestmark = pytest.mark.slow
# One pass of 8,192 tokens: a prompt with four completions.
PASS = [Example((5,) * 513, (Continuation((6,) * 1920),) * 4)]


class Ledger(TorchDispatchMode):
    """Counts operations, the bytes that live at once, and those moved in tensors of one size."""

    def __init__(self, watched=None):
        super().__init__()
        self.operations = self.live = self.peak = self.moved = 0
        self._watched, self._known = watched, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given, made = (
            [t for t in tree_leaves(x) if isinstance(t, torch.Tensor)] for x in (args, result)
        )
        if function.is_view or not made:
            return result
        self.operations += 1
        self.moved += sum(t.nbytes for t in given + made if t.numel() == self._watched)
        self._known.update(tensor.untyped_storage() for tensor in given)
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.fixture
def model(shape):
    module = skeleton(ModelSpec(shape, packed=True), config_of(shape))
    mesh = Mesh.of(SingleGroup(), ParallelismConfig.of())
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield wrap(module, mesh, ModelSpec("", packed=True, dtype="bfloat16"))


@pytest.mark.parametrize(
    ("shape", "forward", "whole", "traffic"),
    [("1.5B", 5, 8, 40), ("7B", 18.5, 30, 50), ("gemma-3-1b", 4.2, 6.5, 70)],
)
def test_a_pass_keeps_to_its_memory_and_its_heads_traffic(model, forward, whole, traffic):
    """Budgets are in GiB, beside the weights. The whole pass's includes the gradients."""
    checkpoint_activations(model.module)
    head = model.module.get_output_embeddings().weight
    with Ledger(head.numel()) as ledger, torch.enable_grad(), model.scoring():
        total = model.forward(Batch.of(PASS), Distribution(), None)[0].sum()
        assert ledger.peak < forward * GIB
        total.backward()
    gradients = sum(weight.grad.nbytes for weight in model.module.parameters())
    assert gradients < ledger.peak < whole * GIB
    assert head.nbytes < ledger.moved < traffic * GIB


@pytest.mark.parametrize(("shape", "most"), [("1.5B", 670), ("7B", 670), ("gemma-3-1b", 1150)])
def test_a_decoded_token_takes_few_operations_however_many_sequences_there_are(
    model, most, monkeypatch
):
    """Norms and attention take the one kernel that each is on a GPU."""
    monkeypatch.setattr(fused_layers, "rms_norm", lambda features, *_: features.clone())
    monkeypatch.setattr(reads, "varlen_attn", lambda query, *_, **__: query.clone())
    monkeypatch.setattr(paged, "read_for", lambda *_: reads.Flash)
    monkeypatch.setattr(copies, "HAS_BFLOAT16", False)

    def operations(sequences):
        counts = []

        def choose(live, _logits):
            counts.append(ledger.operations)
            return [7 if len(counts) < 3 else None] * len(live)

        with Ledger() as ledger, model.decoding():
            model.decode([(5,) * 600] * sequences, 3, choose, 8192)
        return counts[2] - counts[1]

    assert model.module.config.num_hidden_layers < operations(2) == operations(256) < most
