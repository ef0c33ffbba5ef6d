"""Finds out, before a run, whether packing and a layout are right for an architecture.

No list of supported models is kept. A miniature of the model goes through rlexp's code and through
stock transformers, and the results must agree.
"""

import copy
import random
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp import console
from rlexp.batching.batch import Batch
from rlexp.config.schema import ParallelismConfig
from rlexp.errors import UsageError, first_line
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.exact.model import ExactModel
from rlexp.modeling.loading import ModelSpec, freeze_towers, wrap
from rlexp.modeling.miniature import miniature, text_ids, unnumbered
from rlexp.modeling.source import build_model
from rlexp.modeling.vision.features import EncodedPicture, Lookahead
from rlexp.modeling.vision.processor import Processor
from rlexp.modeling.vision.tower import VisionSpec, keep_stock_attention, tower_parameters
from rlexp.modeling.vision.trial import PicturePrompt, picture_prompts
from rlexp.parallel.experts import is_experts
from rlexp.parallel.groups import Group, SingleGroup
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.schedule import run_1f1b
from rlexp.parallel.stages import NoStagesError
from rlexp.parallel.tensor import VOCABULARY, block_kinds
from rlexp.parallel.threads import on_threads
from rlexp.types import Continuation, Distribution, Example, singles

# Far above rounding, and far below what a wrong mask or a missing sum does to random weights.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _Result:
    logprobs: Tensor
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class _Trial:
    module: PreTrainedModel  # the miniature
    examples: list[Example]
    stock: _Result  # from stock transformers, on each sequence alone


@dataclass(frozen=True)
class Architecture:
    """A config as a cache key, which is equal for models that differ only in where they are."""

    kind: type
    settings: str
    is_trusted: bool
    config: PreTrainedConfig = field(compare=False)

    @classmethod
    def of(cls, config: PreTrainedConfig, *, trust_remote_code: bool) -> "Architecture":
        settings = config.to_dict()
        if not trust_remote_code:  # A model's own code is found through its path.
            settings.pop("_name_or_path", None)
        return cls(type(config), repr(settings), trust_remote_code, config)

    def blank(self) -> PreTrainedModel:
        """Builds the model at its real sizes, with no weights."""
        with torch.device("meta"):
            return build_model(copy.deepcopy(self.config), trust_remote_code=self.is_trusted)


PACKED = ModelSpec("", packed=True)


@lru_cache(maxsize=256)  # The jobs of a sweep ask the same questions.
def find_fault(
    model: Architecture, spec: ModelSpec = PACKED, tp_size: int = 1, pp_size: int = 1
) -> str | None:
    """Says why the model cannot run as the spec says at these sizes, or returns None if it can.

    Packing leaves tokens to meet only in attention and recurrences, so it brings context
    parallelism with it. Expert parallelism does not depend on the architecture.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            trial = _trial(model, spec.vision and spec.vision.processor)
            depth = trial.module.config.get_text_config().num_hidden_layers if pp_size > 1 else 1
            layout = ParallelismConfig.of(tp=tp_size, pp=min(pp_size, depth))
            return _compare(trial, spec, layout)
    except NoStagesError as error:
        return str(error)
    except Exception as error:  # noqa: BLE001 - an unknown architecture can fail in any way
        return f"rlexp cannot run its layers that way (a trial raised {first_line(error)})"


@lru_cache(maxsize=256)
def whole_kinds(model: Architecture, spec: ModelSpec, tp_size: int) -> frozenset[str]:
    """Returns the kinds of block that tensor parallelism must leave whole.

    They are those with no known cut, those that the miniature lacks, and those that fail a trial.
    """
    kinds = frozenset(proposed := block_kinds(model.blank(), tp_size))
    try:
        tried = block_kinds(_trial(model, None).module, tp_size)
    except Exception:  # noqa: BLE001 - `find_fault` says what it was.
        return kinds
    cut = {kind for kind in kinds if proposed[kind] and tried.get(kind)}
    cut -= set() if spec.packed else {VOCABULARY}

    def passes(chosen: set[str]) -> bool:
        return not find_fault(model, replace(spec, whole=kinds - chosen), tp_size)

    return kinds - (cut if passes(cut) else {kind for kind in cut if passes({kind})})


@lru_cache(maxsize=256)
def follows_routes(model: Architecture) -> bool:
    """Says whether a packed model's routers take the routes that they are given."""
    alone = Mesh.of(SingleGroup(), ParallelismConfig.of())
    ours = wrap(
        copy.deepcopy(_trial(model, None).module), alone, replace(PACKED, replays_routes=True)
    )
    batch, wanted = Batch.of([Example((1, 2, 3), (Continuation((4,)),))]), range(ours.routers.top_k)
    routes, used = np.tile(wanted, (4, ours.routers.layers, 1)), list[Tensor]()
    for experts in filter(is_experts, ours.module.modules()):
        experts.register_forward_pre_hook(lambda _, args: used.append(args[1].sort().values))
    with torch.no_grad():
        ours.forward(
            replace(batch, prompt_routes=routes[:3], routes=routes[3:]), Distribution(), None
        )
    return all(each.tolist() == [list(wanted)] * 3 for each in used)


def find_vision(model: Architecture, processor: Processor) -> VisionSpec:
    """Finds the way in which a packed model takes pictures as stock transformers does."""
    ways = [VisionSpec(processor, lookahead=each) for each in get_args(Lookahead)]
    way = next((way for way in ways if not find_fault(model, replace(PACKED, vision=way))), None)
    if way is None:
        raise UsageError(str(find_fault(model, replace(PACKED, vision=ways[0]))))
    return replace(way, reached=_reached_by_pictures(model, processor))


@lru_cache(maxsize=256)
def _reached_by_pictures(model: Architecture, processor: Processor) -> frozenset[str]:
    trial = _trial(model, processor)
    towers, gradients = tower_parameters(trial.module), trial.stock.gradients
    named = trial.module.named_parameters()
    return frozenset(unnumbered(n) for n, each in named if each in towers and gradients[n].any())


@lru_cache(maxsize=2)
def _trial(model: Architecture, processor: Processor | None) -> _Trial:
    """Builds the miniature, and runs it. Given a processor, the prompts have pictures."""
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        module, found = miniature(model.config, trust_remote_code=model.is_trusted), []
        if processor:  # Eager attention would hold every patch's scores.
            keep_stock_attention(module)
        prompts = picture_prompts(processor, module) if processor else []
        examples, shown = _examples(module, prompts), {each.ids: each for each in prompts}
        for one in singles(examples):
            targets = torch.tensor(one.continuations[0].ids)
            ids = torch.tensor([[*one.prompt, *targets[:-1]]])
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            if one.prompt in shown:
                inputs = shown[one.prompt].inputs_with(targets[:-1])
            logits = module(**inputs, use_cache=False)
            logprobs = logits.logits[0, len(one.prompt) - 1 :].float().log_softmax(-1)
            found.append(logprobs.gather(-1, targets[:, None])[:, 0])
            found[-1].sum().backward()
    trained = ((name, p) for name, p in module.named_parameters() if p.requires_grad)
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}
    module.zero_grad()
    return _Trial(module, examples, _Result(torch.cat(found).detach(), gradients))


def _compare(trial: _Trial, spec: ModelSpec, layout: ParallelismConfig) -> str | None:
    module, examples = trial.module, trial.examples
    alone, pictures = Mesh.of(SingleGroup(), ParallelismConfig.of()), Batch.of(examples).pictures

    def wrapped(mesh: Mesh) -> LanguageModel:
        own = copy.deepcopy(module)
        if spec.exact:
            freeze_towers(own, ())
        return wrap(own, mesh, spec)

    def encoded_by(model: LanguageModel) -> dict[int, EncodedPicture]:
        return dict(zip(pictures, model.encode(list(pictures.values())), strict=True))

    single = None
    if spec.exact and isinstance(exact := wrapped(alone), ExactModel):
        with console.held_warnings():
            single = _run(exact, examples, encoded_by(exact))
        if exact.operations.strangers:
            return f"it uses {min(exact.operations.strangers)}, which has no exact form"

    def rank(group: Group) -> str | None:
        model = wrapped(Mesh.of(group, layout))
        ours = _run(model, examples, encoded := encoded_by(model))
        with model.showing(encoded):
            decoded = _decoded(model, examples)
        unequal = _unequal(single, ours, decoded) if single else None
        return _difference(trial.stock, ours, decoded) or unequal

    return next(filter(None, on_threads(layout.ranks, rank, in_turn=True)), None)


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
    for name in filter(ours.gradients.__contains__, stock.gradients):
        expected = stock.gradients[name]
        gap = (ours.gradients[name] - expected).norm() / (expected.norm() + floor)
        if not gap <= _TOLERANCE:
            return f"it would train wrongly (the gradient of {name} is {gap:.1%} off in a trial)"
    return None


def _examples(module: PreTrainedModel, pictures: Sequence[PicturePrompt]) -> list[Example]:
    """One prompt is long enough for a recurrent layer to hand its state on to both branches."""
    rng, plain = random.Random(0), text_ids(module)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choice(plain) for _ in range(count))

    start = tokens(3)
    if pictures:
        prompts = [*(each.ids for each in pictures), start]
        return [Example(ids, (Continuation(tokens(3)),)) for ids in prompts]
    return [
        Example(start + tokens(length), (Continuation(tokens(3)), Continuation(tokens(5))))
        for length in (36, 2)
    ]


def _run(
    model: LanguageModel, examples: Sequence[Example], encoded: Mapping[int, EncodedPicture]
) -> _Result:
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

    learning = whole.pictures if model.tower and model.tower.learns else None
    with model.showing(encoded, learning), model.scoring():
        run_1f1b(model.mesh.pp, len(batches), forward, lambda i: model.blank_input(batches[i]))
    sharding, parts = model.sharding, model.take_gradients()
    trained = (name for name, each in sharding.catalogue.items() if each.requires_grad)
    gradients = {name: sharding.whole(name, parts).float() for name in trained}
    return _Result(torch.cat(model.mesh.pp.all_gather_object(found)[-1]), gradients)


def _decoded(model: LanguageModel, examples: Sequence[Example]) -> Tensor:
    """Returns the same log-probabilities, found token by token through the cache."""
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
    found = model.mesh.pp.all_gather_object(found)[-1]
    return torch.stack([logprob for sequence in found for logprob in sequence])
