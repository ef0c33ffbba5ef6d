"""The work that every contender is given."""

import json
import random
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from rlexp.datasets.tasks.lookup import lookup_rows
from rlexp.datasets.tasks.shapes import shapes_rows

GROUP_SIZE = 8
LORA_RANK, LORA_ALPHA = 16, 32
PICTURE_MODEL, PROCESSOR_KWARGS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    {"do_image_splitting": False},
)
_WORKED_EXAMPLES = 3  # With fewer, the untrained model seldom calls its tool.
LEARNING_RATE = 1e-6  # so low that no contender changes how much its model writes


@dataclass(frozen=True)
class Workload:
    batch_size: int
    new_tokens: int  # 0 where nothing is sampled
    trl_micro_batch: int = 0  # sequences or pairs in one pass: the fastest found on a CPU
    sentences: int = 0  # put before each question
    lora: bool = False  # of LORA_RANK, on all linear layers
    max_turns: int = 0  # if it is the lookup task, with its tool
    uneven: bool = False  # word problems, whose answers end when the model ends them
    trains: bool = True
    shape: str | None = None  # of a random model, in place of the one that is given
    pictures: bool = False  # of the shapes task, for PICTURE_MODEL with its tower frozen
    four_bit: bool = False  # whether the adapter's base is in NF4
    offline: str = "dpo"  # the algorithm, where nothing is sampled
    steps: int = 0  # timed after one to warm up. With none, that one is.

    @property
    def algorithm(self) -> str:
        return "grpo" if self.new_tokens else self.offline


WORKLOADS = {
    "short": Workload(4, 24, trl_micro_batch=8, steps=3),
    "long": Workload(4, 24, trl_micro_batch=4, sentences=33),
    "hybrid": Workload(4, 24, trl_micro_batch=4, sentences=33, shape="hybrid_77m"),
    "experts": Workload(4, 24, trl_micro_batch=4, sentences=33, shape="experts_166m"),
    "uneven": Workload(4, 256, trl_micro_batch=4, uneven=True),
    "pairs": Workload(8, 0, trl_micro_batch=1, steps=2),
    "replies": Workload(8, 0, trl_micro_batch=1, offline="sft", steps=2),
    "short_lora": Workload(4, 24, trl_micro_batch=8, lora=True),
    "pairs_lora": Workload(8, 0, trl_micro_batch=1, lora=True),
    "short_nf4": Workload(4, 24, trl_micro_batch=8, lora=True, four_bit=True),
    "labelled": Workload(16, 0, trl_micro_batch=2, offline="kto"),
    "episodes": Workload(4, 96, trl_micro_batch=4, max_turns=3),
    "agents": Workload(4, 96, max_turns=3),
    "pictures": Workload(4, 12, trl_micro_batch=4, pictures=True),
    "pictures_sft": Workload(8, 0, trl_micro_batch=1, pictures=True, offline="sft"),
    "generation": Workload(4, 64, trains=False),
    "uneven_generation": Workload(8, 256, uneven=True, trains=False),
}


def write_rows(workload: Workload, steps: int, file: Path) -> None:
    rng = random.Random(0)
    make = _word_problem if workload.uneven else _problem if workload.new_tokens else _pair
    rows = [make(rng, workload) for _ in range(steps * workload.batch_size)]
    if workload.algorithm in ("sft", "kto"):
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    if workload.algorithm == "kto":
        rows = [row | {"label": rng.random() < 0.5} for row in rows]
    if workload.max_turns:
        rows = [row.columns for row in rng.sample(list(lookup_rows(_WORKED_EXAMPLES)), len(rows))]
    if workload.pictures:
        rows = [_shown(rng, row.columns, file.parent) for row in shapes_rows(len(rows))]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def tool_template() -> Path:
    """TRL takes tools only under a template that it knows. Qwen2.5's has SmolLM2's markers."""
    return Path(str(resources.files("trl")), "chat_templates", "qwen2_5.jinja")


def read_rows(file: str) -> list[dict[str, Any]]:
    with open(file, encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def never_flat(completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that no backward pass can be saved."""
    return [zlib.crc32(text.encode()) / 2**32 for text in _texts(completions)]


def never_flat_and_slow(completions: list[Any], pause: list[float], **_: Any) -> list[float]:
    """Sleeps for the seconds that the rows give, as if it asked a judge."""
    time.sleep(pause[0])
    return never_flat(completions)


class ThreeTurns:
    """A dialogue whose replies differ in length, whatever the model says."""

    def reset(self, **_: Any) -> None:
        self.turns = 0

    def step(self, _: str) -> str | None:
        self.turns += 1
        return (
            prose(random.Random(random.random()), random.randint(1, 2)) if self.turns < 3 else None
        )


def _texts(completions: list[Any]) -> Iterator[str]:
    return (each if isinstance(each, str) else each[-1]["content"] for each in completions)


def _problem(rng: random.Random, workload: Workload) -> dict[str, str]:
    a, b = rng.randint(1, 20), rng.randint(1, 20)
    return {"prompt": f"{prose(rng, workload.sentences)} What is {a} + {b}?".strip()}


def _word_problem(rng: random.Random, _: Workload) -> dict[str, str]:
    """It has GSM8K's form and length: 40 to 90 tokens, and an answer that takes several steps."""
    story = [f"A shop starts the week with {rng.randint(200, 400)} books on its shelves."]
    for day in ("Monday", "Tuesday", "Wednesday", "Thursday")[: rng.randint(1, 4)]:
        boxes, each, verb = rng.randint(2, 6), rng.randint(3, 8), rng.choice(("buys", "sells"))
        story.append(f"On {day} it {verb} {boxes} boxes of {each} books.")
    story.append("How many books does it have then? Think step by step.")
    return {"prompt": " ".join(story)}


def _shown(rng: random.Random, task: dict[str, Any], folder: Path) -> dict[str, str]:
    image, completion = str(task["image"].save(folder)), prose(rng, rng.randint(2, 12))
    return {"prompt": task["prompt"], "image": image, "completion": completion}


def _pair(rng: random.Random, _: Workload) -> dict[str, str]:
    chosen, rejected = (prose(rng, rng.randint(6, 20)) for _ in range(2))
    return {"prompt": f"{prose(rng, 1)} What else?", "chosen": chosen, "rejected": rejected}


def prose(rng: random.Random, sentences: int) -> str:
    """Ten tokens a sentence. Two texts part in their first, so they share no start."""
    places, things = ("Room", "Box", "Table", "Car", "Bag"), ("cups", "books", "keys", "coins")
    return " ".join(
        f"{rng.choice(places)} {rng.randint(10, 99)} holds {rng.randint(10, 99)} "
        f"{rng.choice(things)}."
        for _ in range(sentences)
    )
