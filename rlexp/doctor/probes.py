"""What the doctor feeds a model."""

from dataclasses import replace

from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.chat.episode_format import extended
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.picture_marks import joined, pictures_of
from rlexp.modeling.vision.trial import trial_pictures
from rlexp.plan.planner import Plan
from rlexp.types import Continuation, Distribution, Example, Request, Tokens

NEW_TOKENS = 12
_LONG_PROMPT = 160  # vLLM caches a prefix only in blocks, of up to 128 tokens
_REPLIES = ("The answer is 12, since 7 + 5 = 12.", "The question has no answer, I think.")
_MOST_EXAMPLES = 8


class UnlikelihoodLoss(CrossEntropyLoss):
    """Negated cross-entropy, since a confident model's own samples can hardly get likelier."""

    @property
    def weights(self) -> dict[str, float]:
        return {name: -weight for name, weight in super().weights.items()}


def prompts(plan: Plan) -> list[Prompt]:
    """Returns some of the run's own prompts, enough for every data-parallel rank to have one.

    Where the model takes pictures, the first prompt has one.
    """
    count = min(max(2, plan.config.parallelism.dp_size), _MOST_EXAMPLES)
    own = list(map(_prompt, plan.corpus.train[:count]))
    if plan.policy.spec.vision:  # A prompt with a picture is never cut, so these must fit.
        fitting = sorted(map(_prompt, plan.dataset.train_items), key=lambda p: not _shows(p))
        own = [_with_picture(fitting[0]), *fitting[1:count]]
    return list(map(plan.policy.reader.episodes.shown, own)) if plan.environment else own


def _prompt(item: Item) -> Prompt:
    """Returns an item's prompt. A plain-text row has none, so its text is used instead."""
    if item.prompt.messages or not item.turns:
        return item.prompt
    return replace(item.prompt, messages=[{"role": "user", "content": item.turns[0]["content"]}])


def _shows(prompt: Prompt) -> bool:
    """Says whether it has a picture itself, and not only in its row's later turns."""
    return bool(pictures_of(prompt.messages, prompt.pictures))


def _with_picture(prompt: Prompt) -> Prompt:
    return prompt if _shows(prompt) else extended(prompt, joined([trial_pictures()[0]]))


def distribution(plan: Plan) -> Distribution:
    """Returns the distribution to test. It avoids temperature 1, where ignoring it would pass."""
    temperature, chat = plan.config.sampling.temperature, plan.policy.reader.chat
    temperature = 0.7 if temperature == 1 else temperature
    return Distribution(temperature, vocab_size=chat.vocab_size, banned=chat.banned_ids)


def text_of(ids: Tokens) -> Tokens:
    """Leaves out the ids of pictures."""
    return tuple(each for each in ids if each >= 0)


def _prompt_length(plan: Plan) -> int:
    return max(1, min(_LONG_PROMPT, plan.policy.source.context_length - NEW_TOKENS))


def examples(plan: Plan) -> list[Example]:
    chat = plan.policy.reader.chat

    def example(prompt: Prompt) -> Example:
        replies = (chat.reply_ids(prompt, {"role": "assistant", "content": r}) for r in _REPLIES)
        continuations = tuple(Continuation(ids[:NEW_TOKENS]) for ids in replies)
        ids = chat.prompt_ids(prompt)
        return Example(ids if _shows(prompt) else ids[-_prompt_length(plan) :], continuations)

    return list(map(example, prompts(plan)))


def requests(plan: Plan) -> list[Request]:
    own, length = [example.prompt for example in examples(plan)], _prompt_length(plan)
    long = (text_of(own[0]) * length + own[0])[-max(length, len(own[0])) :]
    return [Request(ids, (plan.config.seed, i), 3) for i, ids in enumerate([long, *own[1:]])]
