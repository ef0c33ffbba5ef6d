"""Joins an episode's calls into contexts, and says why each further one began.

It goes by tokens and texts alone, so the order in which the calls came makes no difference.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlexp.agents.calls import Call
from rlexp.agents.messages import Gist
from rlexp.episodes.player import Context
from rlexp.episodes.trajectory import ModelCall, Trajectory

Chain = list[Call]  # in which each call's prompt begins with all of the call before


def as_contexts(calls: Sequence[Call], *, truncated: bool) -> list[Context]:
    """Each call is in one context. Where a later context repeats it, it is part of the prompt."""
    contexts, earlier = [], list[Call]()
    for chain in _in_order(_chains(calls)):
        first, last = chain[0].question.prompt, chain[-1]
        messages = [*last.question.prompt.messages[len(first.messages) :], last.reading.message]
        trajectory = _trajectory(chain, truncated)
        first = replace(first, pictures=last.question.prompt.pictures)
        contexts.append(Context(trajectory, first, messages, _fork(chain[0], earlier)))
        earlier += chain
    return contexts


def _chains(calls: Sequence[Call]) -> list[Chain]:
    chains, ends = list[Chain](), list[tuple[int, ...]]()
    for call in sorted(calls, key=lambda call: (len(call.prompt_ids), call.key)):
        prompt = call.prompt_ids
        extended = [index for index, ids in enumerate(ends) if prompt[: len(ids)] == ids]
        if extended:
            chains[index := max(extended, key=lambda index: len(ends[index]))].append(call)
            ends[index] = call.ids
        else:
            chains.append([call])
            ends.append(call.ids)
    return chains


def _in_order(chains: list[Chain]) -> list[Chain]:
    """Puts a context after those whose replies its prompt quotes, and else the shorter first."""
    replies = [{call.reading.reply.strip() for call in chain} - {""} for chain in chains]
    quoted = []
    for chain in chains:
        prompt = "\n".join(each["content"] for each in chain[0].question.prompt.messages)
        quoted.append({i for i, own in enumerate(replies) if any(each in prompt for each in own)})
    left, ordered = set(range(len(chains))), []
    while left:
        left.remove(first := min(left, key=lambda i: (len(quoted[i] & (left - {i})), i)))
        ordered.append(chains[first])
    return ordered


def _trajectory(chain: Chain, truncated: bool) -> Trajectory:
    known = [0, *(len(call.ids) for call in chain)]
    pairs = zip(chain, known, strict=False)
    return Trajectory([ModelCall(c.prompt_ids[n:], c.completion) for c, n in pairs], truncated)


def _fork(call: Call, earlier: Sequence[Call]) -> str:
    """Returns the key in `FORKS` that says why a call did not go on in an earlier one's context."""
    if not earlier:
        return ""
    prompt, gists = call.question.prompt, call.question.gists
    if any(each.question.ids == call.question.ids for each in earlier):
        return "resampled"
    # A turn of the model's that an earlier call had not been shown yet should be its reply.
    replied = [
        each
        for each in earlier
        if [gist.role for gist in gists[len(each.question.gists) :][:1]] == ["assistant"]
    ]
    for each in sorted(replied, key=lambda each: -len(each.question.gists)):
        asked, count = each.question.gists, len(each.question.gists)
        if each.is_continued_by(prompt, gists):
            return "branch"
        if gists[:count] == asked and each.is_reply(gists[count]):
            return "tools"
        if gists[1:count] == asked[1:] and asked[0].role != "user" and gists[0] != asked[0]:
            return "system"
        if gists[:count] == asked and not _has_twin(each, earlier, gists[count]):
            return "reply"
    is_known = any(each.is_reply(gist) for gist in gists for each in earlier)
    return "history" if is_known else "fresh"


def _has_twin(call: Call, earlier: Sequence[Call], gist: Gist) -> bool:
    """Says whether another reply to the same messages is the one that came back."""
    return any(e.question.gists == call.question.gists and e.is_reply(gist) for e in earlier)
