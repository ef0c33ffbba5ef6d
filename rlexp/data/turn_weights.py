"""The keys by which trainers' files say whether a turn is to be trained on."""

from collections.abc import Mapping
from typing import Any

from rlexp.data.rows import Row

# Each has the value that means "train on it". They are those of OpenAI, ms-swift, Axolotl, slime,
# LLaMA-Factory and torchtune.
WEIGHT_KEYS = (
    dict.fromkeys(("weight", "loss", "train", "training"), 1)
    | dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 1)
    | {"masked": 0}
)
_SPAN_KEYS = ("train_detail", "training_detail")  # With these Axolotl trains on parts of a turn.


def has_weight(turn: Mapping[str, Any]) -> bool:
    return len(turn) == 2 or all(turn.get(key, on) == on for key, on in WEIGHT_KEYS.items())


def asks_for_loss(turn: Mapping[str, Any]) -> bool:
    return any(turn.get(key) == on for key, on in WEIGHT_KEYS.items())


def telling_weights(turn: Mapping[str, Any], *, is_reply: bool) -> dict[str, Any]:
    """Returns a turn's weights that differ from the default, which trains on replies only."""
    usual = {key: on if is_reply else 1 - on for key, on in WEIGHT_KEYS.items()}
    weights = {key: turn[key] for key in usual if turn.get(key) not in (None, usual[key])}
    return weights | {key: turn[key] for key in _SPAN_KEYS if turn.get(key)}


def check_weights(row: Row, column: str, turn: Mapping[str, Any]) -> None:
    for key, value in turn.items():
        if key in WEIGHT_KEYS and value not in (0, 1):
            advice = "that must be 1 or 0"
        elif key in _SPAN_KEYS and value:
            advice = "give it a weight of 1 or 0 instead"
        else:
            continue
        raise row.error(
            f"a message in the column {column!r} has the {key} {value!r:.80}. A turn is trained on "
            f"whole or not at all, so {advice}."
        )
