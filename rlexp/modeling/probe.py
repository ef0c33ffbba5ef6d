"""Finds out, before a run, whether packing and tensor parallelism are right for an architecture.

No list of supported models is kept. A miniature of the model goes through rlexp's code and through
stock transformers, and the results must agree.
"""

import copy
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.errors import first_line
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.loading import wrap
from rlexp.modeling.miniature import miniature
from rlexp.parallel.groups import Alone, Group, on_threads
from rlexp.parallel.tensor import UnsupportedPlanError
from rlexp.types import Continuation, Distribution, Example

# Far above rounding, and far below what a wrong mask or a missing sum does to random weights.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Result:
    logprobs: Tensor
    gradients: dict[str, Tensor]


def find_fault(config: PreTrainedConfig, tp_size: int, *, trust_remote_code: bool) -> str | None:
    """Why the model cannot run packed on `tp_size` ranks, or None if it can."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compare(miniature(config, trust_remote_code=trust_remote_code), tp_size)
    except UnsupportedPlanError as error:
        return str(error)
    except Exception as error:  # noqa: BLE001 - an unknown architecture can fail in any way
        return f"a trial on a miniature of it failed with {first_line(error)}"


def _compare(module: PreTrainedModel, tp_size: int) -> str | None:
    examples = _examples(module.get_input_embeddings().num_embeddings)
    stock = _run(wrap(copy.deepcopy(module), Alone(), packed=False), examples)

    def rank(group: Group) -> str | None:
        model = wrap(copy.deepcopy(module), group, packed=True)
        return _difference(stock, _run(model, examples), _decoded(model, examples))

    return next(filter(None, on_threads(tp_size, rank)), None)


def _difference(stock: _Result, ours: _Result, decoded: Tensor) -> str | None:
    for path, logprobs in (("packed", ours.logprobs), ("decoded", decoded)):
        gap = (logprobs - stock.logprobs).abs().max()
        if not gap <= _TOLERANCE:
            return f"its {path} log-probabilities are {gap:.2g} off those of stock transformers"
    # Some gradients are zero but for rounding, such as that of a bias on the keys.
    floor = 1e-3 * max(gradient.norm() for gradient in stock.gradients.values())
    for name, expected in stock.gradients.items():
        gap = (ours.gradients.get(name, 0) - expected).norm() / (expected.norm() + floor)
        if not gap <= _TOLERANCE:
            return f"the gradient of {name} is {gap:.1%} off that of stock transformers"
    return None


def _examples(vocab_size: int) -> list[Example]:
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(1, vocab_size) for _ in range(count))

    start = tokens(3)
    return [
        Example(start + tokens(length), (Continuation(tokens(3)), Continuation(tokens(5))))
        for length in (6, 2)
    ]


def _run(model: LanguageModel, examples: Sequence[Example]) -> _Result:
    logprobs = model.logprobs(examples, Distribution()).sampled
    logprobs.sum().backward()
    model.sharding.sum_shared_gradients()
    gradients = {
        name: model.sharding.whole(parameter, parameter.grad)
        for name, parameter in model.module.named_parameters()
        if parameter.grad is not None
    }
    return _Result(logprobs.detach(), gradients)


def _decoded(model: LanguageModel, examples: Sequence[Example]) -> Tensor:
    """The same log-probabilities, token by token through the cache."""
    prompts = [example.prompt for example in examples for _ in example.continuations]
    scripts = [c.ids for example in examples for c in example.continuations]
    found: list[list[Tensor]] = [[] for _ in scripts]

    def follow(live: Sequence[int], logits: Tensor) -> list[int | None]:
        tokens: list[int | None] = []
        for index, row in zip(live, logits.log_softmax(-1), strict=True):
            token = scripts[index][len(found[index])]
            found[index].append(row[token])
            tokens.append(token if len(found[index]) < len(scripts[index]) else None)
        return tokens

    model.decode(prompts, max(map(len, scripts)), follow, prefill_tokens=64)
    return torch.stack([logprob for sequence in found for logprob in sequence])
