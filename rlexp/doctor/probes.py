"""What the doctor feeds a model."""

from dataclasses import replace

from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.datasets.items import Item, Prompt
from rlexp.plan.planner import Plan
from rlexp.types import Continuation, Distribution, Example, Request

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
    """Returns some of the run's own prompts, enough for every data-parallel rank to have one."""
    count = min(max(2, plan.config.parallelism.dp_size), _MOST_EXAMPLES)
    own = list(map(_prompt, plan.corpus.train[:count]))
    return list(map(plan.policy.reader.episodes.shown, own)) if plan.environment else own


def _prompt(item: Item) -> Prompt:
    """Returns an item's prompt. A plain-text row has none, so its text is used instead."""
    if item.prompt.messages or not item.turns:
        return item.prompt
    return replace(item.prompt, messages=[{"role": "user", "content": item.turns[0]["content"]}])


def distribution(plan: Plan) -> Distribution:
    """Returns the distribution to test. It avoids temperature 1, where ignoring it would pass."""
    temperature = plan.config.sampling.temperature
    vocab_size = plan.policy.reader.chat.vocab_size
    return Distribution(0.7 if temperature == 1 else temperature, vocab_size=vocab_size)


def prompt_length(plan: Plan) -> int:
    return max(1, min(_LONG_PROMPT, plan.policy.source.context_length - NEW_TOKENS))


def examples(plan: Plan) -> list[Example]:
    chat = plan.policy.reader.chat

    def example(prompt: Prompt) -> Example:
        replies = (chat.reply_ids(prompt, {"role": "assistant", "content": r}) for r in _REPLIES)
        continuations = tuple(Continuation(ids[:NEW_TOKENS]) for ids in replies)
        return Example(chat.prompt_ids(prompt)[-prompt_length(plan) :], continuations)

    return list(map(example, prompts(plan)))


def requests(plan: Plan) -> list[Request]:
    own, length = [example.prompt for example in examples(plan)], prompt_length(plan)
    long = (own[0] * length)[-length:]
    return [Request(ids, (plan.config.seed, i), 3) for i, ids in enumerate([long, *own[1:]])]
