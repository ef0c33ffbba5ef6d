"""Finds out, before a run, whether packing and a layout are right for an architecture.

No list of supported models is kept. A miniature of the model goes through rlexp's code and through
stock transformers, and the results must agree.
"""

import copy
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.batching.batch import Batch
from rlexp.config.schema import ParallelismConfig
from rlexp.errors import first_line
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.exact.audit import Audit
from rlexp.modeling.exact.layers import uncovered
from rlexp.modeling.loading import wrap
from rlexp.modeling.miniature import miniature
from rlexp.parallel.groups import Group, SingleGroup
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.schedule import run_1f1b
from rlexp.parallel.tensor import UnsupportedPlanError
from rlexp.parallel.threads import on_threads
from rlexp.types import Continuation, Distribution, Example

# Far above rounding, and far below what a wrong mask or a missing sum does to random weights.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Result:
    logprobs: Tensor
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class _Architecture:
    """A config as a cache key, which is equal for models that differ only in where they are."""

    kind: type
    settings: str
    config: PreTrainedConfig = field(compare=False)

    @classmethod
    def of(cls, config: PreTrainedConfig, *, trust_remote_code: bool) -> "_Architecture":
        settings = config.to_dict()
        if not trust_remote_code:  # A model's own code is found through its path.
            settings.pop("_name_or_path", None)
        return cls(type(config), repr(settings), config)


def find_fault(
    config: PreTrainedConfig,
    tp_size: int = 1,
    pp_size: int = 1,
    *,
    trust_remote_code: bool,
    exact: bool = False,
) -> str | None:
    """Says why the model cannot run packed at these sizes, or returns None if it can.

    A model that can be packed mixes tokens only in attention, so it takes context parallelism too.
    """
    architecture = _Architecture.of(config, trust_remote_code=trust_remote_code)
    return _probe(architecture, tp_size, pp_size, trust_remote_code, exact)


@lru_cache(maxsize=256)  # The jobs of a sweep ask the same questions.
def _probe(
    architecture: _Architecture, tp_size: int, pp_size: int, trust_remote_code: bool, exact: bool
) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = miniature(architecture.config, trust_remote_code=trust_remote_code)
            depth = module.config.get_text_config().num_hidden_layers if pp_size > 1 else 1
            layout = ParallelismConfig.of(tp=tp_size, pp=min(pp_size, depth))
            return _compare(module, layout, exact)
    except UnsupportedPlanError as error:
        return str(error)
    except Exception as error:  # noqa: BLE001 - an unknown architecture can fail in any way
        return f"rlexp cannot run its layers that way (a trial raised {first_line(error)})"


def _compare(module: PreTrainedModel, layout: ParallelismConfig, exact: bool) -> str | None:
    examples = _examples(module.get_input_embeddings().num_embeddings)
    alone = Mesh.of(SingleGroup(), ParallelismConfig.of())

    def packed(mesh: Mesh) -> LanguageModel:
        return wrap(copy.deepcopy(module), mesh, packed=True, exact=exact)

    if exact and (part := uncovered(module)):
        return f"its {part} has no exact form"
    if exact and (operations := _unknown_operations(packed(alone), examples)):
        return f"it uses {operations[0]}, which has no exact form"
    stock = _run(wrap(copy.deepcopy(module), alone, packed=False), examples)
    single = _run(packed(alone), examples) if exact else None

    def rank(group: Group) -> str | None:
        model = packed(Mesh.of(group, layout))
        ours, decoded = _run(model, examples), _decoded(model, examples)
        unequal = _unequal(single, ours, decoded) if single else None
        return _difference(stock, ours, decoded) or unequal

    return next(filter(None, on_threads(layout.ranks, rank, in_turn=True)), None)


def _unknown_operations(model: LanguageModel, examples: Sequence[Example]) -> list[str]:
    with torch.no_grad(), model.scoring(), Audit() as audit:
        model.forward(Batch.of(examples), Distribution(), None)
    return audit.strangers


def _unequal(single: _Result, ours: _Result, decoded: Tensor) -> str | None:
    pairs = {"decoded log-probabilities": (decoded, single.logprobs)}
    pairs |= {f"gradients of {n}": (g, single.gradients[n]) for n, g in ours.gradients.items()}
    unequal = (name for name, pair in pairs.items() if not torch.equal(*pair))
    return next((f"its {name} differ in their bits" for name in unequal), None)


def _difference(stock: _Result, ours: _Result, decoded: Tensor) -> str | None:
    for path, logprobs in (("packed", ours.logprobs), ("decoded", decoded)):
        gap = (logprobs - stock.logprobs).abs().max()
        if not gap <= _TOLERANCE:
            return f"it would train wrongly ({path} log-probabilities are {gap:.2g} off in a trial)"
    # Some gradients are zero but for rounding, such as that of a bias on the keys.
    floor = 1e-3 * max(gradient.norm() for gradient in stock.gradients.values())
    for name, expected in stock.gradients.items():
        gap = (ours.gradients[name] - expected).norm() / (expected.norm() + floor)
        if not gap <= _TOLERANCE:
            return f"it would train wrongly (the gradient of {name} is {gap:.1%} off in a trial)"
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
    """Differentiates the sum of all log-probabilities, in the passes that the model asks for."""
    whole, found = Batch.of(examples), list[Tensor]()
    (plan,) = model.batching(64).plan(whole, range(len(whole)), split=False)
    batches = [whole.take(chunks) for chunks in plan]

    def forward(index: int, received: Tensor | None) -> Tensor:
        output = model.forward(batches[index], Distribution(), received)
        if not model.mesh.is_last_stage:
            return output
        found.append(output[0].detach())
        return output[0].sum()

    with model.scoring():
        run_1f1b(model.mesh.pp, len(batches), forward, lambda i: model.blank_input(batches[i]))
    sharding, parts = model.sharding, model.take_gradients()
    gradients = {name: sharding.whole(name, parts).float() for name in sharding.catalogue}
    return _Result(torch.cat(model.mesh.pp.all_gather_object(found)[-1]), gradients)


def _decoded(model: LanguageModel, examples: Sequence[Example]) -> Tensor:
    """Returns the same log-probabilities, found token by token through the cache."""
    prompts = [example.prompt for example in examples for _ in example.continuations]
    scripts = [c.ids for example in examples for c in example.continuations]
    found: list[list[Tensor]] = [[] for _ in scripts]

    def follow(live: Sequence[int], logits: Tensor) -> list[int | None]:
        tokens: list[int | None] = []
        for index, row in zip(live, model.log_softmax(logits), strict=True):
            token = scripts[index][len(found[index])]
            found[index].append(row[token])
            tokens.append(token if len(found[index]) < len(scripts[index]) else None)
        return tokens

    model.decode(prompts, max(map(len, scripts)), follow, prefill_tokens=64)
    found = model.mesh.pp.all_gather_object(found)[-1]
    return torch.stack([logprob for sequence in found for logprob in sequence])
