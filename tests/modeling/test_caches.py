"""Each way to read the cache against stock transformers, and what the cache shares."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlexp.modeling.caches import paged, reads
from rlexp.modeling.caches.paged import PagedCache
from rlexp.modeling.caches.reads import PAGE
from rlexp.types import Distribution, Request, Sampling
from tests import oracle
from tests.episodes.parity import check_against_stock
from tests.ranks import Rig, worker_spec

START = tuple(range(6, 16))
PROMPTS = [(*START, 20, 21, 22), (*START, 30), START[:8], (40,), tuple(range(50, 75))]
SAMPLING = Sampling(Distribution(), 14, frozenset({0, 2, 7, 20, 30}))


def paged_attention(query, keys, values, starts, _, longest_query, longest, **options):
    """Does what torch documents of `varlen_attn` with a block table, and checks what it demands."""
    tables, lengths, (left, right) = map(options.get, ("block_table", "seqused_k", "window_size"))
    assert tables.dtype == lengths.dtype == starts.dtype == torch.int32
    assert all(each.is_contiguous() for each in (keys, values, tables, lengths))
    assert starts.tolist() == [*range(len(query) + 1)] and longest_query == 1
    assert lengths.max() <= longest and (right == 0 or left == right == -1)
    outputs = []
    for own, table, length in zip(query, tables, lengths.tolist(), strict=True):
        first = max(length - 1 - left, 0) if left >= 0 else 0
        key, value = (t[table].flatten(0, 1)[first:length].transpose(0, 1) for t in (keys, values))
        grouped = {name: options[name] for name in ("scale", "enable_gqa")}
        outputs.append(F.scaled_dot_product_attention(own[:, None], key, value, **grouped)[:, 0])
    return torch.stack(outputs)


@pytest.fixture(params=["in bags", "gathered", "flash"])
def _either_cache(request, monkeypatch):
    """Pages of 4 tokens, read as on a CPU, or in one of the two ways of a GPU."""

    def read_for(layer, query, value):
        is_plain = layer.softcap is layer.sinks is None and query.shape[-1] == value.shape[-1]
        return reads.Flash if request.param == "flash" and is_plain else reads.Gathered

    monkeypatch.setattr(reads, "PAGE", 4)
    monkeypatch.setattr(reads, "varlen_attn", paged_attention)
    if request.param != "in bags":
        monkeypatch.setattr(paged, "read_for", read_for)


@pytest.mark.usefixtures("_either_cache")
@pytest.mark.parametrize(
    ("family", "tp_size"),
    [("llama", 1), ("gemma2", 4), ("gemma4", 1), ("deepseek_v3", 1), ("gpt_oss", 2), ("bamba", 1)],
)
def test_sequences_that_share_starts_and_end_apart_match_stock(model_folder, family, tp_size):
    rig = Rig.on_threads(worker_spec(model_folder(family), "backend.cache_tokens=200"), tp_size)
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


def test_a_start_is_held_once_until_its_last_sequence_goes():
    cache = PagedCache(torch.device("cpu"), 4)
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
        decoder.reserve(8 * 7 * PAGE, 7 * PAGE)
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


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_flash_attention_reads_shared_pages_as_gathering_does(model_folder, monkeypatch, family):
    folder = model_folder(family, head_dim=32, max_position_embeddings=1024)
    model = Rig.alone(worker_spec(folder, dtype="bfloat16", device="cuda")).model
    prompts = [tuple(6 + n % 50 for n in range(length)) for length in (510, 510, 3)]

    def logits():
        seen = []

        def choose(running, found):
            seen.append(found.clone())
            return [7 + each if len(seen) < 5 else None for each in running]

        model.decode(prompts, 5, choose, 2048)
        return torch.cat(seen)

    found = logits()
    monkeypatch.setattr(paged, "read_for", lambda *_: reads.Gathered)
    assert oracle.relative_error(found, logits()) < 0.02
