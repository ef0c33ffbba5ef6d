"""vLLM's own CUDA kernel for top-k and top-p, run by Triton's interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlexp.generation.vllm.repairs import limit_vocabulary
from rlexp.modeling.logprobs import EXCLUDED, target_logprobs
from rlexp.parallel.groups import SingleGroup
from rlexp.types import Distribution, Sampling

pytestmark = pytest.mark.vllm
WORDS, PADDING = 77, 1500

# Triton reads its switch as it is imported, and vLLM's CPU build puts a placeholder in its place.
INTERPRET = """
import sys, torch, triton, triton.language, vllm.triton_utils as utils
import vllm.model_executor.warmup.jit_warmup_triton_helper
utils.triton, utils.tl = triton, triton.language
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton as cut
from triton.runtime import interpreter
class Counter(int):  # Compiled, a loop's counter is a tensor, and the kernel casts it.
    def to(self, dtype): return int(self)
interpreter.range = lambda *limits: list(map(Counter, range(*limits)))
def column(value, dtype):
    return value and torch.full((2,), value, dtype=dtype)
cases = torch.load(sys.argv[1])
torch.save(
    {n: cut(x, column(k, torch.int32), column(p, torch.float32)) for n, (x, k, p) in cases.items()},
    sys.argv[1],
)
"""


class Model:
    def compute_logits(self, logits):
        return logits.clone()


def limited(logits):
    limit_vocabulary(model := Model(), WORDS)
    return model.compute_logits(logits)


LOGITS = 2 * torch.randn(2, WORDS + PADDING, generator=torch.manual_seed(0))
BIASED = LOGITS[:, : WORDS + 6] + EXCLUDED * (torch.arange(WORDS + 6) >= WORDS)
TIED = limited(LOGITS.round())


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    cases = {"ties": (TIED.clone(), 20, None)}
    for name, logits in (("biased", BIASED), ("limited", limited(LOGITS))):
        cases |= {f"{name} k": (logits.clone(), 20, None), f"{name} p": (logits.clone(), None, 0.9)}
    torch.save(cases, file := tmp_path_factory.mktemp("kernel") / "cases.pt")
    environment = os.environ | {"TRITON_INTERPRET": "1", "VLLM_NO_USAGE_STATS": "1"}
    subprocess.run([sys.executable, "-c", INTERPRET, file], env=environment, check=True)
    return torch.load(file)


@pytest.mark.parametrize(
    ("kind", "warp"), [("k", TopKLogitsWarper(20)), ("p", TopPLogitsWarper(0.9))]
)
def test_a_finite_bias_turns_the_cut_off_and_the_limit_keeps_it(cut, kind, warp):
    assert (cut[f"biased {kind}"] > EXCLUDED).sum(-1).tolist() == [WORDS] * 2
    kept = cut[f"limited {kind}"].isfinite()
    assert torch.equal(kept[:, :WORDS], warp(None, LOGITS[:, :WORDS]).isfinite())
    assert not kept[:, WORDS:].any()


def test_on_ties_the_trainer_agrees_only_with_the_sampling_mask(cut):
    from vllm.logprobs import Logprob
    from vllm.outputs import SamplingMask

    from rlexp.generation.vllm.generator import _completion

    logprobs, tokens = cut["ties"].log_softmax(-1).max(-1)
    output = SimpleNamespace(
        token_ids=tokens.tolist(),
        logprobs=[{int(t): Logprob(float(p))} for t, p in zip(tokens, logprobs, strict=True)],
        routed_experts=None,
        sampling_mask=SamplingMask(
            [row.isfinite().nonzero()[:, 0].tolist() for row in cut["ties"]]
        ),
        weight_versions=[SimpleNamespace(version="0")],
        stop_reason=None,
    )
    distribution = Distribution(top_k=20)
    kept = _completion(output, Sampling(distribution, 2, frozenset())).kept
    told, guessed = (
        target_logprobs(TIED[:, :WORDS], tokens, sizes, distribution, SingleGroup())[0]
        for sizes in (kept, None)
    )
    assert kept.tolist() == [20, 20]
    assert (told - logprobs).abs().max() < 1e-6 < 1e-3 < (guessed - logprobs).abs().max()
    greedy = _completion(output, Sampling(Distribution(0), 2, frozenset()))
    assert torch.tensor(greedy.logprobs).isnan().all()
