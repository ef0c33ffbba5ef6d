"""Rewrites the rows of other trainers' files with the columns that rlexp looks for."""

from dataclasses import replace
from typing import Any

from rlexp.datasets.messages import text_cell
from rlexp.datasets.rows import Row, UnusableRowError
from rlexp.datasets.tools import parsed

_TELLTALE_COLUMNS = frozenset({"input", "completions"})


def standardised(row: Row) -> Row:
    if _TELLTALE_COLUMNS.isdisjoint(columns := row.columns):
        return row
    if isinstance(columns.get("input"), dict) and "messages" in columns["input"]:
        return replace(row, columns=_from_openai(columns))
    if "context" in columns and "completions" in columns and "chosen" not in columns:
        return replace(row, columns=_from_nemo_rl(row))
    return row


def history_of(row: Row) -> list[dict[str, str]] | None:
    """Returns the turns of LLaMA-Factory's `history` column, or None if it holds something else."""
    pairs = parsed(row.columns.get("history")) or []
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        return None
    return [
        {"role": role, "content": text_cell(row, f"history.{number}.{side}")}
        for number in range(len(pairs))
        for side, role in enumerate(("user", "assistant"))
    ]


def _from_openai(columns: dict[str, Any]) -> dict[str, Any]:
    """Moves `messages` and `tools` out of the `input` column of an OpenAI preference row."""
    given, others = columns["input"], {k: v for k, v in columns.items() if k != "input"}
    return others | {key: given[key] for key in ("messages", "tools") if key in given}


def _from_nemo_rl(row: Row) -> dict[str, Any]:
    """Converts a NeMo RL preference row, in which the completion of lower rank is chosen."""
    entries = parsed(row.columns["completions"])
    if not isinstance(entries, list) or not all(
        isinstance(each, dict) and isinstance(each.get("rank"), int | float) for each in entries
    ):
        return row.columns
    if len(entries) != 2:
        raise row.error(f"it has {len(entries)} ranked completions, and a pair needs 2.")
    best, worst = sorted(entries, key=lambda each: each["rank"])
    if best["rank"] == worst["rank"]:
        raise UnusableRowError("ranked alike")
    others = {k: v for k, v in row.columns.items() if k not in ("context", "completions")}
    sides = {"chosen": best.get("completion"), "rejected": worst.get("completion")}
    return others | {"messages": row.columns["context"]} | sides
