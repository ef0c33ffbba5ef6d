import pytest
from transformers import AutoTokenizer

from rlexp.chat.encoding import Reader, encode_demonstration, encode_problem, encode_replies
from rlexp.chat.format import ChatFormat
from rlexp.datasets.forms import Item, Prompt, UnusableRowError
from rlexp.datasets.rows import Row
from tests import tiny
from tests.datasets.messages import assistant, user

WORDS = tiny.tokenizer()
MERGING = tiny.tokenizer(template=None, merges=[("a", "b"), (" ", "x")])
TURNS = [assistant("one"), user("more"), assistant("two"), user("bye")]


def reader(tokenizer=WORDS, max_length=100, **options):
    return Reader(ChatFormat(tokenizer, frozenset({0}), **options), max_length)


def item(question="Q", **parts):
    return Item(Row({}, "rows", 1), Prompt([user(question)]), **parts)


def texts(example, tokenizer=WORDS):
    return [
        tokenizer.decode(ids) for ids in (example.prompt, *(c.ids for c in example.continuations))
    ]


def trained(example, tokenizer=WORDS):
    (turns,) = example.continuations
    return tokenizer.decode([i for i, counts in zip(turns.ids, turns.mask, strict=True) if counts])


@pytest.mark.parametrize(
    ("use_template", "expected"), [(True, "<bos><user>Q<end>\n<assistant>"), (False, "<bos>Q")]
)
def test_bos_comes_once(use_template, expected):
    assert (
        WORDS.decode(encode_problem(item(), reader(use_template=use_template), 5).ids) == expected
    )


def test_the_templates_end_of_turn_stops_too():
    assert reader().chat.stop_ids == {0, WORDS.convert_tokens_to_ids("<end>")}


def test_template_arguments_reach_the_template():
    words = tiny.tokenizer("{% if loud %}!{% endif %}" + tiny.TEMPLATE)
    problem = encode_problem(item(), reader(words, template_kwargs={"loud": True}), 5)
    assert words.decode(problem.ids).startswith("!")


def test_a_prompt_needs_room_for_its_completion():
    assert len(encode_problem(item(), reader(max_length=11), 5).ids) == 6
    with pytest.raises(UnusableRowError, match="too long"):
        encode_problem(item(), reader(max_length=10), 5)


def test_each_model_reads_a_pair_in_its_own_tokens_and_template():
    pair = encode_replies(item(replies=("ab", "c")), reader(), reader(MERGING))
    assert texts(pair.policy) == ["<bos><user>Q<end>\n<assistant>", "ab<end>", "c<end>"]
    assert texts(pair.reference, MERGING) == ["<bos>Q", "ab<eos>", "c<eos>"]
    assert len(pair.reference.continuations[0].ids) == 2


def test_a_trailing_space_does_not_merge_into_a_response():
    plain = reader(MERGING)
    pair = encode_replies(item("Q ", replies=("xy", "z")), plain, plain)
    assert texts(pair.policy, MERGING) == ["<bos>Q ", "xy<eos>", "z<eos>"]


@pytest.mark.parametrize(("limits", "kept"), [((11, 100), "ababa"), ((100, 5), "ababab")])
def test_truncation_gives_both_models_the_same_text(limits, kept):
    readers = reader(WORDS, limits[0]), reader(MERGING, limits[1])
    pair = encode_replies(item(replies=("ab" * 20, "c")), *readers)
    assert pair.truncated
    assert texts(pair.policy)[1:] == [kept, "c<end>"]
    assert texts(pair.reference, MERGING)[1:] == [kept, "c<eos>"]


@pytest.mark.parametrize(("limit", "reason"), [(6, "too long"), (9, "chosen equals rejected")])
def test_a_pair_that_truncation_ruins_is_skipped(limit, reason):
    with pytest.raises(UnusableRowError, match=reason):
        encode_replies(item(replies=("same one", "same two")), reader(max_length=limit), reader())


def test_only_assistant_turns_and_their_ends_are_trained_on():
    (example,) = encode_demonstration(item(turns=TURNS), reader()).examples
    whole = WORDS.apply_chat_template([user("Q"), *TURNS[:3]], tokenize=False)
    assert "".join(texts(example)) + "\n" == whole
    assert trained(example) == "one<end>two<end>"


def test_a_template_that_rewrites_history_gets_a_sequence_per_turn():
    content = "m.content if loop.last else m.content[:2]"
    words = tiny.tokenizer(tiny.TEMPLATE.replace("m.content", content))
    first, second = encode_demonstration(item(turns=TURNS), reader(words)).examples
    assert (trained(first), trained(second)) == ("one<end>", "two<end>")
    assert "<assistant>on<end>" in texts(second)[0]


def test_an_end_token_that_is_also_the_pad_token_is_trained_on():
    (example,) = encode_demonstration(item(turns=TURNS), reader(MERGING)).examples
    assert trained(example, MERGING) == "one<eos>two<eos>"


def test_a_long_demonstration_is_cut_and_marked():
    row = encode_demonstration(item(turns=TURNS), reader(max_length=8))
    assert (trained(row.examples[0]), row.truncated) == ("on", True)


@pytest.mark.hub
def test_smollm2_gets_the_ids_of_its_own_template():
    words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (example,) = encode_demonstration(item(turns=TURNS), reader(words)).examples
    expected = words.apply_chat_template([user("Q"), *TURNS[:3]], return_dict=False)
    assert [*example.prompt, *example.continuations[0].ids] == expected[:-1]  # less a line break
    assert trained(example, words) == "one<|im_end|>two<|im_end|>"


@pytest.mark.parametrize("text", ["hi", "<bos>hi<eos>"])
def test_a_whole_text_has_one_bos_and_one_eos(text):
    whole = Item(Row({}, "rows", 1), Prompt([], verbatim=True), turns=[assistant(text)])
    assert texts(encode_demonstration(whole, reader()).examples[0]) == ["<bos>", "hi<eos>"]
