"""Checks prompts' token ids against the model's own tokenizer, and checks the stop tokens."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import GenerationConfig

from rlexp.chat.pictures import with_image_parts
from rlexp.datasets.items import Prompt
from rlexp.datasets.picture_marks import pictures_of
from rlexp.doctor import probes
from rlexp.doctor.check import Check
from rlexp.plan.planner import Plan

_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Marker"}]


def check_tokens(plan: Plan) -> Iterator[Check]:
    tokenizer, chat = plan.policy.source.tokenizer, plan.policy.reader.chat
    prompt = probes.prompts(plan)[0]
    ids = chat.prompt_ids(prompt)
    starts = len(list(itertools.takewhile(lambda token: token == tokenizer.bos_token_id, ids)))
    cause = (
        f"BOS is doubled: a prompt starts with {starts} of {tokenizer.bos_token!r}. Two of the "
        "chat template, the tokenizer and the dataset's text each add one."
    )
    yield Check("BOS", "at the start", starts, 1, cause)
    if chat.is_templated(prompt):
        yield _template(plan, prompt)
    missing = sorted(_ends(plan) - chat.stop_ids)
    cause = "The model names no end token, so every completion runs to the limit."
    if missing:
        cause = f"{tokenizer.convert_ids_to_tokens(missing)} end a turn, but stop no completion."
    yield Check("stop tokens", "missing", len(missing) or not chat.stop_ids, 0, cause)


def _template(plan: Plan, prompt: Prompt) -> Check:
    tokenizer, chat = plan.policy.source.tokenizer, plan.policy.reader.chat
    ours = chat.model_ids(chat.prompt_ids(prompt))
    theirs = _stock(plan, prompt, add_generation_prompt=True, return_dict=False)
    if chat.pictures and (pictures := pictures_of(prompt.messages, prompt.pictures)):
        text = _stock(plan, prompt, add_generation_prompt=True, tokenize=False)
        inputs = chat.pictures.processor(text, [each.decode() for each in pictures])
        theirs = inputs["input_ids"][0].tolist()
    wrong = [i for i, (a, b) in enumerate(itertools.zip_longest(ours, theirs)) if a != b]

    def explain() -> str:
        a, b = (tokenizer.decode(list(ids[wrong[0] :][:6])) for ids in (ours, theirs))
        return f"From token {wrong[0]} the prompt reads {a!r}, and apply_chat_template's {b!r}."

    return Check.of("chat template", "tokens that differ", len(wrong), 0, explain)


def _stock(plan: Plan, prompt: Prompt, **options: bool) -> Any:
    template = plan.policy.reader.chat.template
    assert template is not None
    messages = with_image_parts(template.renderer.dialect.spell(prompt.messages), prompt.pictures)
    arguments = template.renderer.arguments(prompt)
    return plan.policy.source.tokenizer.apply_chat_template(messages, **arguments, **options)


def _ends(plan: Plan) -> set[int]:
    """Returns the ids that should stop a reply, by the generation config and the chat template."""
    source, ends = plan.policy.source, []
    with suppress(OSError):  # the file is optional
        listed = GenerationConfig.from_pretrained(
            source.name, revision=source.revision
        ).eos_token_id
        ends += listed if isinstance(listed, list) else [listed]
    if plan.policy.reader.chat.has_template:
        text = _stock(plan, Prompt(_EXCHANGE), tokenize=False).rpartition("Marker")[2].lstrip()
        after = source.tokenizer.encode(text, add_special_tokens=False)
        added = source.tokenizer.added_tokens_decoder
        closing = list(itertools.takewhile(added.__contains__, after))
        ends += closing[:1] if plan.policy.reader.chat.stop_ids.isdisjoint(closing) else []
    return {end for end in ends if end is not None}
