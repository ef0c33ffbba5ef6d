"""Requests for a generator, and checks of what it does with them."""

from dataclasses import replace

from rlexp.types import Distribution, Request, Sampling
from tests import oracle, tiny

STOPS = frozenset({0, 2, 7, 20, 30})
REQUESTS = [Request(e.prompt, (0, i), 4) for i, e in enumerate(oracle.random_groups())]
PLAIN = Sampling(Distribution(), 14, STOPS)


def check_stop_strings(rig, requests):
    """Completions must be those of a run with no stops, cut after the first stop string."""
    decode, free = tiny.tokenizer().decode, Sampling(Distribution(vocab_size=77), 14, frozenset())
    whole = [c.ids for group in rig.generate(requests, free) for c in group]
    stops = decode(whole[0][2:5]), decode(whole[1][-2:]), "<user>"
    found = [
        c for group in rig.generate(requests, replace(free, stop_strings=stops)) for c in group
    ]
    for ids, completion in zip(whole, found, strict=True):
        ends = [n for n in range(1, 15) if any(stop in decode(ids[:n]) for stop in stops)]
        assert (completion.ids, completion.truncated) == (ids[: min(ends, default=14)], not ends)
    assert len(found[0].ids) <= 5 and any(completion.truncated for completion in found)


def feeds_of(worker):
    """Collects the number of tokens in each forward pass."""
    feeds = []
    embedding = worker.model.module.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: feeds.append(args[0].numel()))
    return feeds
