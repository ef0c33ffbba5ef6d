"""Both key-value caches against stock transformers, and what the paged one shares."""

import numpy as np
import pytest
import torch

from rlexp.modeling.caches import paged
from rlexp.modeling.caches.paged import PAGE, PagedCache
from rlexp.modeling.caches.slots import SlotCache
from rlexp.modeling.packed import PackedModel
from rlexp.types import Distribution, Request, Sampling
from tests import oracle
from tests.episodes.parity import check_against_stock
from tests.ranks import Rig, worker_spec

START = tuple(range(6, 16))
PROMPTS = [(*START, 20, 21, 22), (*START, 30), START[:8], (40,), tuple(range(50, 75))]
SAMPLING = Sampling(Distribution(), 14, frozenset({0, 2, 7, 20, 30}))


@pytest.fixture
def small_pages(monkeypatch):
    """Pages of 4 tokens, whose unwritten places hold NaN."""
    monkeypatch.setattr(paged, "PAGE", 4)
    for name in ("new_empty", "new_empty_strided"):
        make = getattr(torch.Tensor, name)

        def poisoned(*args, make=make, **kwargs):
            blank = make(*args, **kwargs)
            return blank.fill_(torch.nan) if blank.is_floating_point() else blank

        monkeypatch.setattr(torch.Tensor, name, poisoned)


@pytest.fixture(params=["pages", "slots"])
def _either_cache(request, monkeypatch, small_pages):
    if request.param == "slots":  # A GPU has this one.
        monkeypatch.setattr(PackedModel, "_cache", lambda model: SlotCache(model.device))


@pytest.mark.usefixtures("_either_cache")
@pytest.mark.parametrize(
    ("family", "tp_size"),
    [("llama", 1), ("gemma2", 4), ("gemma4", 1), ("deepseek_v3", 1), ("gpt_oss", 2), ("bamba", 1)],
)
@pytest.mark.parametrize("limit", ["max_sequences=256", "cache_tokens=120"])
def test_sequences_that_share_starts_and_end_apart_match_stock(
    model_folder, family, tp_size, limit
):
    rig = Rig.on_threads(worker_spec(model_folder(family), f"backend.{limit}"), tp_size)
    requests = [Request(prompt, (index,), 3) for index, prompt in enumerate(PROMPTS)]
    groups, stock = rig.generate(requests, SAMPLING), oracle.stock_model(model_folder(family))
    assert len({len(each.ids) for group in groups for each in group}) > 3
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for each in group:
            expected = oracle.stock_logprobs(stock, prompt, each.ids)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.usefixtures("_either_cache")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_later_turns_match_stock(model_folder, family):
    check_against_stock(Rig.alone(worker_spec(model_folder(family))), model_folder(family))


@pytest.mark.usefixtures("small_pages")
def test_a_start_is_held_once_until_its_last_sequence_goes():
    cache = PagedCache()
    cache.resize(4, 12)
    prompt, other = np.arange(10), np.r_[:5, 10:15]
    cache.recording(None, [0, 1, 2], [prompt, prompt, other])
    assert cache._tables == {0: [0, 1, 2], 1: [0, 1, 3], 2: [0, 4, 5]}
    cache.drop([0, 2])
    assert sorted(cache._free) == [2, 4, 5]
    cache.recording(None, [3], [prompt])  # These are the rows of another pack.
    assert sorted(cache._tables[3]) == [2, 4, 5]
    cache.drop([1, 3])
    assert sorted(cache._free) == list(range(6))


def test_pages_are_allocated_as_they_are_needed_and_never_past_the_limit(model_folder):
    """Eight sequences share a prompt of 4 pages, and come to have 3 of their own."""
    with Rig.alone(worker_spec(model_folder())).model.decoder(2048) as decoder:
        decoder.resize(8, 7 * PAGE)
        arrivals, sizes = dict.fromkeys(range(8), (5,) * 4 * PAGE), []
        for _ in range(3 * PAGE):
            decoder.step(arrivals, lambda running, _: [5] * len(running))
            arrivals, stores = {}, decoder._cache._layers.values()
            sizes += {len(store) for pair in stores for store in pair}
        assert sorted(set(sizes)) == [4 * 3 // 2, (4 + 8) * 3 // 2, (4 + 16) * 3 // 2]

        decoder.step({}, lambda *_: [None] * 8)
        decoder.drop(range(8))
        decoder.step({n: (6 + n,) * 7 * PAGE for n in range(8)}, lambda *_: [None] * 8)
        assert {len(store) for pair in stores for store in pair} == {8 * 7}
