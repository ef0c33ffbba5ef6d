"""Every chat template in TRL, against stock transformers and TRL's templates with masks."""

import itertools
import json
import re
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from rlexp.chat.encoding import encode_demonstration, encode_problem, encode_replies
from rlexp.datasets.forms import Forms
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from rlexp.plan.preview import marked_text
from tests.chat import templates
from tests.datasets.messages import assistant, user
from tests.ranks import settings

SCHEMA = {"type": "object", "properties": {"lake": {"type": "string", "description": "Its name."}}}
TOOL = {
    "type": "function",
    "function": {"name": "depth", "description": "In m.", "parameters": SCHEMA},
}


def calling(*lakes):
    functions = [{"name": "depth", "arguments": {"lake": lake}} for lake in lakes]
    calls = [
        {"type": "function", "id": f"call0000{i}", "function": f} for i, f in enumerate(functions)
    ]
    return assistant("") | {"tool_calls": calls}


QUESTION, SYSTEM = user("Howdeep?"), {"role": "system", "content": "Bebrief."}
RESULT = {"role": "tool", "name": "depth", "tool_call_id": "call00000", "content": "Sounded"}
THOUGHT = assistant("Quitedeep.") | {"reasoning_content": "Recallit."}
ROWS = {
    "plain": [QUESTION, assistant("Quitedeep.")],
    "system": [SYSTEM, QUESTION, assistant("Quitedeep.")],
    "multi-turn": [QUESTION, assistant("Shallow."), user("Surely?"), assistant("Quitedeep.")],
    "reasoning": [QUESTION, THOUGHT],
    "inline reasoning": [QUESTION, assistant("<think>\nRecallit.\n</think>\n\nQuitedeep.")],
    "multi-turn reasoning": [QUESTION, THOUGHT, user("Surely?"), THOUGHT | {"content": "Truly."}],
    "call": [QUESTION, calling("Ohrid")],
    "two calls": [QUESTION, calling("Ohrid", "Prespa")],
    "call and result": [QUESTION, calling("Ohrid"), RESULT, assistant("Quitedeep.")],
}
LISTED = "You can use these tools"
WORDS = re.compile(r"Howdeep|Bebrief|Quitedeep|Shallow|Surely|Truly|Recallit|Ohrid|Prespa|Sounded")


def spellings(messages):
    """The ways in which a user of stock transformers might have to write the same messages."""
    for parts, text, null, thought in itertools.product(
        *[(False, True)] * 3, ("", "field", "inline")
    ):
        written = json.loads(json.dumps(messages))
        for message in written:
            if inline := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"]):
                if thought == "field":
                    message |= {"reasoning_content": inline[1], "content": inline[2]}
            elif thought == "inline" and (why := message.pop("reasoning_content", None)):
                message["content"] = f"<think>\n{why}\n</think>\n\n{message['content']}"
            if thought == "field" and "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            for call in message.get("tool_calls", ()):
                if text:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
                if null:
                    message["content"] = None
            if parts and message["content"] is not None:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield written


def stock(name, messages, tools, **options):
    """Returns each rendering that the template gives, with the span of its last masked part."""
    file, found = templates.FOLDER / f"{name}.jinja", []
    source = file.read_text() if file.exists() else "{{ raise_exception('') }}"
    options |= {"tools": tools, "bos_token": "<BOS>", "eos_token": "<EOS>"}
    masks = "endgeneration" in source
    for written in {json.dumps(each): each for each in spellings(messages)}.values():
        with suppress(TemplateError, TypeError):
            (text,), spans = render_jinja_template(
                [written], chat_template=source, return_assistant_tokens_mask=masks, **options
            )
            found.append((text, last_stretch(spans[0]) if masks and spans[0] else None))
    printed_list = re.compile("type.: .text")
    return [(text, span) for text, span in found if not printed_list.search(text)]


def last_stretch(spans):
    start, end = spans[-1]
    for earlier_start, earlier_end in reversed(spans[:-1]):
        start = earlier_start if earlier_end == start else start
    return start, end


def expresses(name, messages, tools):
    """Says whether stock transformers can write every reply, with all before it but thoughts."""
    return all(
        any(
            set(WORDS.findall(json.dumps(messages[: index + 1]))) - {"Recallit"}
            <= set(WORDS.findall(text))
            for text, _ in stock(name, messages[: index + 1], tools)
        )
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    )


@cache
def forms():
    return Forms(settings().dataset)


def trained_turns(chat, examples):
    """Returns, for each stretch under the loss, all text before it and its own."""
    turns = []
    for (text,) in (marked_text(chat, example) for example in examples):
        for match in re.finditer("«(.*?)»", text, re.DOTALL):
            turns.append((re.sub("[«»]", "", text[: match.start()]), match[1]))
    return turns


@cache
def reader(name):
    return templates.reader(templates.tokenizer(name))


def judge(name, kind):
    """Returns how the row came out, and fails unless an oracle or a warning bears that out."""
    messages, tools = ROWS[kind], [TOOL] if "call" in kind else None
    row = Row({"messages": messages, "tools": tools}, "rows", 1)
    try:
        encoded = encode_demonstration(forms().demonstration(row), reader(name))
    except UsageError as error:
        assert "chat template" in str(error) and not expresses(name, messages, tools)
        return "refused"
    notes, chat = " ".join(encoded.notes), reader(name).chat
    if LISTED in marked_text(chat, encoded.examples[0])[0]:
        # episodes/test_format.py has that form. Here, the template must have had no better one.
        listed = any("Its name." in text for text, _ in stock(name, [QUESTION], tools))
        assert not (listed and expresses(name, messages, tools))
        taught = "".join(target for _, target in trained_turns(chat, encoded.examples))
        assert WORDS.findall(taught) == WORDS.findall(json.dumps(messages[1::2]))
        return "tools in the system message"
    if "no system role" in notes:
        assert not expresses(name, messages, tools)
        messages = [user(f"{SYSTEM['content']}\n\n{QUESTION['content']}"), *messages[2:]]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    turns = trained_turns(chat, encoded.examples)
    assert all(example.continuations[0].ids[-1] in chat.stop_ids for example in encoded.examples)
    verdicts = [
        judge_turn(name, messages[: index + 1], tools, *turn, notes)
        for index, turn in zip(replies, turns, strict=True)
    ]
    return min(verdicts, key=["reasoning unused", "reasoning restored", "right"].index)


def judge_turn(name, messages, tools, before, target, notes):
    asked = [text for text, _ in stock(name, messages[:-1], tools, add_generation_prompt=True)]
    assert before in asked or (
        "generation prompt ends in" in notes and any(text.startswith(before) for text in asked)
    )
    wanted, verdict = WORDS.findall(json.dumps(messages[-1])), "right"
    if "Recallit" in wanted and "Recallit" not in target:
        assert "reasoning, so it is unused" in notes
        own = stock(name, messages, tools)
        assert not any("Recallit" in text for text, _ in own if "<think>\nRecallit" not in text)
        wanted, verdict = [word for word in wanted if word != "Recallit"], "reasoning unused"
    assert sorted(WORDS.findall(target)) == sorted(wanted)
    since_question = (before + target).rpartition("?")[2]
    assert len(messages) > 3 or max(map(since_question.count, ("<think>", "</think>"))) <= 1

    renderings = stock(name, messages, tools) + stock(f"{name}_training", messages, tools)
    # GLM's end is the next speaker's marker, and DeepSeek forgets its own after a single call.
    unended = re.sub(
        r"<\|(user|observation)\|>$|(?<=call▁end｜>)<｜end▁of▁sentence｜>$", "", target
    )
    matching = [(text, span) for text, span in renderings if text.startswith(before + unended)]
    if not matching:  # Its reasoning was put back, or the template rewrote earlier turns.
        assert "Recallit" in before + target
        answer = re.sub(r"(<think>)?\s*Recallit.\s*</think>\s*", "", unended)
        assert any(answer in text for text, _ in renderings)
        assert (
            answer == unended
            or "between <think> tags" in notes
            or any(unended in t for t, _ in renderings)
        )
        return verdict if any(unended in text for text, _ in renderings) else "reasoning restored"
    for text, span in matching:
        assert not WORDS.search(text[len(before + unended) :])
        if span and span[0] < len(before + unended):
            # TRL's mask may take in part of the generation prompt, or leave out a thought.
            assert set(WORDS.findall(text[len(before) : span[0]])) <= {"Recallit"}
            assert len(before + unended) <= span[1]
    return verdict


@cache
def verdicts_of(name):
    return {kind: judge(name, kind) for kind in ROWS}


@pytest.mark.parametrize("name", templates.NAMES)
def test_each_row_is_right_or_refused_for_what_the_template_cannot_write(name):
    refused = {kind for kind, verdict in verdicts_of(name).items() if verdict == "refused"}
    assert all("call" in kind for kind in refused)


def test_the_counts_in_the_docs():
    counts = Counter(v for name in templates.NAMES for v in verdicts_of(name).values())
    page = " ".join((Path(__file__).parents[2] / "docs/templates.md").read_text().split())
    assert f"{len(templates.NAMES)} templates" in page
    assert all(
        f"| {verdict.capitalize()} | {count} |" in page for verdict, count in counts.items()
    ), counts


@pytest.mark.parametrize("name", templates.NAMES)
def test_dpo_and_grpo_get_the_text_that_sft_does(name):
    def encoded(encode, form, columns, *more):
        return encode(form(Row(columns | {"tools": [TOOL]}, "rows", 1)), reader(name), *more)

    chat, sides = reader(name).chat, (THOUGHT, assistant("Shallow."))
    columns = {"prompt": [QUESTION], "chosen": [sides[0]], "rejected": [sides[1]]}
    pair = encoded(encode_replies, forms().pair, columns, reader(name)).policy
    for side, continuation in zip(sides, pair.continuations, strict=True):
        row = encoded(encode_demonstration, forms().demonstration, {"messages": [QUESTION, side]})
        (example,) = row.examples
        assert pair.prompt + continuation.ids == example.prompt + example.continuations[0].ids
    problem = encoded(encode_problem, partial(forms().problem, needs_answer=False), columns, 1)
    asked = stock(name, [QUESTION], [TOOL], add_generation_prompt=True)
    shown = "".join(chat.spell(problem.ids))
    assert "Its name." in shown and (LISTED in shown or shown in [text for text, _ in asked])


@pytest.mark.parametrize("name", templates.NAMES)
@pytest.mark.parametrize("thought", ["Recallit.", ""])
def test_no_turn_of_a_conversation_gets_two_thoughts(name, thought):
    first, last = (
        assistant(f"<think>\n{thought}\n</think>\n\n{x}") for x in ("Shallow.", "Truly.")
    )
    row = Row({"messages": [QUESTION, first, user("Surely?"), last]}, "rows", 1)
    encoded = encode_demonstration(forms().demonstration(row), reader(name))
    turns = trained_turns(reader(name).chat, encoded.examples)
    for (before, target), answer in zip(turns, ("Shallow.", "Truly."), strict=True):
        assert answer in target and thought in target
        for turn in (before + target).partition("Howdeep?")[2].split("Surely?"):
            assert turn.count("<think>") <= 1 and turn.count("</think>") <= 1
