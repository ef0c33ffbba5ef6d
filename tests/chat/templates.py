"""The real chat templates that come with TRL, each on a tokenizer that has its markers."""

import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlexp.chat.encoding import Reader
from rlexp.chat.format import ChatFormat

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)
_MARKER = re.compile(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]")


def markers(name):
    return sorted(set(_MARKER.findall((FOLDER / f"{name}.jinja").read_text())))


def tokenizer(name):
    """It has a token for each byte, so any text comes back whole."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(markers(name))
    template = (FOLDER / f"{name}.jinja").read_text()
    ends = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def reader(words, max_length=100_000, **options):
    return Reader(ChatFormat(words, frozenset({words.eos_token_id}), **options), max_length)
