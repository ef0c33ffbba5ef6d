"""Scores an answer with a reasoning-gym task, without letting its verifier run that answer.

Several verifiers hand the policy's text to `eval`, or to sympy's parser, which calls `eval`. They
get only a literal, or a formula that is written anew from a syntax tree of plain arithmetic.
"""

import ast
import math
import re
from collections.abc import Callable
from contextlib import suppress
from operator import add, floordiv, mul, sub, truediv
from typing import Any

_READ_A_LIST = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_READ_A_FORMULA = (
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
)
_NAME = re.compile(r"[a-zA-Z]|pi|exp|log|ln|sqrt|Abs|a?(?:sin|cos|tan|cot|sec|csc)h?")
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: add,
    ast.Sub: sub,
    ast.Mult: mul,
    ast.Div: truediv,
    ast.FloorDiv: floordiv,
    ast.Pow: math.pow,
}
_HIGHEST_DEGREE = 200  # sympy would never finish 9**9**9.
_UNREADABLE = "?"  # It gets the score that the task gives to nonsense.
_NOT_PYTHON = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, ArithmeticError)


def score(task: Any, name: str, answer: str, entry: dict[str, Any]) -> float:
    """Scores an answer. `name` is the task that made the entry, also where `task` is a mixture."""
    if name == "game_of_life_halting":  # Its verifier compares bool(text), so any text passes.
        return float(answer.strip("'\".").lower() == entry["answer"].lower())
    if name in _READ_A_LIST and not _is_literal(answer):
        return float(answer in entry["metadata"].get("valid_answers", [entry["answer"].strip()]))
    if name in _READ_A_FORMULA and answer != entry["answer"]:
        answer = _rewritten(answer)
    if name == "puzzle24" and not _solves_puzzle24(answer, entry["metadata"]["numbers"]):
        answer = _UNREADABLE
    try:
        return float(task.score_answer(answer, entry))
    except Exception:  # noqa: BLE001 - Several verifiers raise on what they cannot parse.
        return 0.0


def _is_literal(text: str) -> bool:
    with suppress(*_NOT_PYTHON):
        return isinstance(ast.literal_eval(text), list | tuple)
    return False


def _rewritten(formula: str) -> str:
    with suppress(*_NOT_PYTHON):
        tree = ast.parse(formula, mode="eval").body
        if _degree(tree) <= _HIGHEST_DEGREE:
            return ast.unparse(tree)
    return _UNREADABLE


def _degree(node: ast.expr) -> float:
    """Returns the highest power that a formula takes. Raises ValueError for anything else."""
    match node:
        case ast.Constant(int() | float()):
            return 1
        case ast.Name(name) if _NAME.fullmatch(name):
            return 1
        case ast.UnaryOp(ast.UAdd() | ast.USub(), operand):
            return _degree(operand)
        case ast.BinOp(base, ast.Pow(), exponent):
            return _degree(base) * _degree(exponent) * max(abs(_value(exponent)), 1)
        case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC:
            return max(_degree(left), _degree(right))
        case ast.Call(ast.Name(name), [argument], []) if len(name) > 1 and _NAME.fullmatch(name):
            return _degree(argument)
    raise ValueError("That is no arithmetic.")


def _value(node: ast.expr) -> float:
    """Works out arithmetic in floats, with 1 for each variable."""
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(operator, operand):
            return -_value(operand) if isinstance(operator, ast.USub) else _value(operand)
        case ast.BinOp(left, operator, right):
            return _ARITHMETIC[type(operator)](_value(left), _value(right))
        case ast.Call(_, [argument]):
            return math.exp(abs(_value(argument)))  # No function grows faster.
    return 1.0


def _solves_puzzle24(formula: str, numbers: list[int]) -> bool:
    """Checks a formula, since the task's verifier takes any four numbers and rounds down."""
    with suppress(*_NOT_PYTHON):
        is_24 = math.isclose(_value(ast.parse(formula, mode="eval").body), 24)
        return is_24 and sorted(map(int, re.findall(r"\d+", formula))) == sorted(numbers)
    return False
