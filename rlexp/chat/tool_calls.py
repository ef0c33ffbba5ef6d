"""Reads the tool calls in a sampled turn, in the form of the model's own family.

The form that fits a chat template is the one that reads back a call which it has written.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from rlexp.datasets.tools import ARGUMENT_KEYS, Tool, parsed

_MALFORMED = "The tool call is malformed. It needs a tool's name, and arguments as a JSON object."
_UNREADABLE = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)
_JSON_WORDS = {"null": None, "true": True, "false": False}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str = ""  # what the model is told, if the call could not be read


class CallForm(Protocol):
    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """Takes a turn with no thought in it. Returns its other text, and its calls."""


class _Untyped(str):
    """A value that its form writes with no quotes, so that only the tool's schema says its type."""


@dataclass(frozen=True)
class _Marked:
    """`pattern` matches a call. With a group `name`, `read` makes the arguments of its group
    `body`, and otherwise a whole call or a list of them."""

    pattern: str
    read: Callable[[str], Any] = json.loads

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        pattern, calls = re.compile(self.pattern, re.DOTALL), list[ToolCall]()
        for match in pattern.finditer(text):
            try:
                found = self.read(match["body"])
            except _UNREADABLE:
                found = None
            if "name" in pattern.groupindex:
                found = {"name": match["name"], "arguments": found}
            calls += (_call(each, tools) for each in (isinstance(found, list) and found) or [found])
        return pattern.sub("", text), calls


@dataclass(frozen=True)
class TokenizersForm:
    """The form that a tokenizer's own `response_template` describes."""

    tokenizer: Any

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        try:
            found = self.tokenizer.parse_response(text, prefix="", tools=tools)
        except _UNREADABLE:
            return text, [_call(None, tools)]
        calls = [_call(each, tools) for each in found.get("tool_calls") or ()]
        return found.get("content") or "", calls


def _literal(source: str | ast.expr) -> Any:
    """Reads JSON, Python's spelling of it, or a mixture. It runs nothing."""
    if isinstance(source, str):
        with suppress(ValueError):
            return json.loads(source)
    tree = ast.parse(source.strip(), mode="eval").body if isinstance(source, str) else source
    return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(tree))))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_JSON_WORDS[node.id])


def _tagged(pattern: str, body: str) -> dict[str, Any]:
    """Reads arguments that each stand in tags. DeepSeek's also say which are strings."""
    arguments = {}
    for match in re.finditer(pattern, body, re.DOTALL):
        is_string, value = match.groupdict().get("string"), match["value"]
        typed = _literal(value) if is_string == "false" else value
        arguments[match["key"].strip()] = typed if is_string else _Untyped(value)
    return arguments


def _gemma(body: str) -> Any:
    """Reads {a:1,b:<|"|>x<|"|>}, in which keys have no quotes and strings no escapes."""
    pieces = body.split('<|"|>')
    keys = partial(re.sub, r"(?<=[{,])([^{}\[\],:]+):", lambda key: f"{key[1].strip()!r}:")
    return _literal("".join(repr(p) if i % 2 else keys(p) for i, p in enumerate(pieces)))


def _pythonic(body: str) -> list[dict[str, Any] | None]:
    """Reads [add(a=1), add(a=2)], or such calls on lines of their own."""
    nodes = [each.value if isinstance(each, ast.Expr) else each for each in ast.parse(body).body]
    return [
        {
            "name": ast.unparse(call.func),
            "arguments": {k.arg: _literal(k.value) for k in call.keywords},
        }
        if isinstance(call, ast.Call) and not call.args
        else None
        for node in nodes
        for call in (node.elts if isinstance(node, ast.List) else [node])
    ]


_NAME, _BODY = r"(?P<name>[\w.-]*)", r"(?P<body>.*?)"
_BAR, _SPACE = "\uff5c", "\u2581"  # in DeepSeek's markers
_DEEPSEEK, _DSML = f"<{_BAR}tool{_SPACE}", f"{_BAR}DSML{_BAR} ?"

# Qwen 2.5 and 3: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
HERMES = _Marked(rf"<tool_call>{_BODY}(?:</tool_call>|\Z)")
KNOWN_FORMS: tuple[CallForm, ...] = (
    HERMES,
    # Qwen 3.5: <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    _Marked(
        rf"<tool_call>\s*(?:<function={_NAME}>)?{_BODY}(?:</tool_call>|\Z)",
        partial(_tagged, r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    # GLM and Laguna: <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    _Marked(
        rf"<tool_call>\s*{_NAME}{_BODY}(?:</tool_call>|\Z)",
        partial(
            _tagged, r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
        ),
    ),
    # Llama 3: the whole turn is {"name": "add", "parameters": {"a": 1}}
    _Marked(r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"\s*:))(?P<body>.*)'),
    # gpt-oss: to=functions.add<|channel|>commentary json<|message|>{"a": 1}
    _Marked(rf"to=functions\.{_NAME}.{{0,60}}?<\|message\|>(?P<body>.*)"),
    # Gemma 4: <|tool_call>call:add{a:1,b:<|"|>x<|"|>}<tool_call|>
    _Marked(rf"<\|tool_call>(?:call:{_NAME})?{_BODY}(?:<tool_call\|>|\Z)", _gemma),
    # DeepSeek V3: a marker, the name, and JSON, which V3.0 puts in a Markdown fence
    _Marked(
        rf"{_DEEPSEEK}call{_SPACE}begin{_BAR}>(?:function{_DEEPSEEK}sep{_BAR}>(?!{{))?{_NAME}"
        rf"(?:{_DEEPSEEK}sep{_BAR}>|\s*```json)?{_BODY}(?:```\s*)?"
        rf"(?:{_DEEPSEEK}call{_SPACE}end{_BAR}>|\Z)"
    ),
    # DeepSeek V4 and Muse: <invoke name="add"><parameter name="a">1</parameter></invoke>
    _Marked(
        rf'(?:<(?:{_DSML}|\w+:)\w*calls>\s*)?<(?P<space>{_DSML}|\w+:)invoke name="{_NAME}">{_BODY}'
        r"(?:</(?P=space)invoke>(?:\s*</(?P=space)\w*calls>)?|\Z)",
        partial(
            _tagged,
            r'<(?P<tag>[^<>"]*parameter) name="(?P<key>[^"]+)"(?: string="(?P<string>\w+)")?>'
            r"(?P<value>.*?)</(?P=tag)>",
        ),
    ),
    # Mistral: [TOOL_CALLS]add[ARGS]{"a": 1}, and earlier [TOOL_CALLS][{"name": "add", ...}]
    _Marked(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?{_BODY}(?=\[TOOL_CALLS\]|\Z)"),
    _Marked(r"\[TOOL_CALLS\](?P<body>.*)"),
    # Inkling: add<|content_invoke_tool_json|>{"name": "add", "args": {"a": 1}}<|end_message|>
    _Marked(rf"[\w.-]{{0,64}}<\|content_invoke_tool_json\|>{_BODY}(?:<\|end_message\|>|\Z)"),
    # LFM2 and OLMo 3: add(a=1)
    _Marked(rf"<\|tool_call_start\|>\s*{_BODY}(?:<\|tool_call_end\|>|\Z)", _pythonic),
    _Marked(rf"<function_calls>\s*{_BODY}(?:</function_calls>|\Z)", _pythonic),
)


def _call(found: Any, tools: Sequence[Tool]) -> ToolCall:
    function = found.get("function") if isinstance(found, dict) else None
    named = function if isinstance(function, dict) else found
    name = named.get("name") if isinstance(named, dict) else None
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
        return ToolCall("unknown", fault=_MALFORMED)
    arguments = parsed(next((named[key] for key in ARGUMENT_KEYS if key in named), {}))
    if not (isinstance(arguments, dict) and all(isinstance(key, str) for key in arguments)):
        return ToolCall(name, fault=_MALFORMED)
    schema: Tool = next((t["function"] for t in tools if t["function"]["name"] == name), {})
    declared = (schema.get("parameters") or {}).get("properties") or {}
    return ToolCall(
        name, {key: _typed(v, _types(declared.get(key))) for key, v in arguments.items()}
    )


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    stated = schema.get("type") or []
    own = {stated} if isinstance(stated, str) else {t for t in stated if isinstance(t, str)}
    choices = map(_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())])
    return own.union(*choices, ["null"] if schema.get("nullable") else [])


def _typed(value: Any, types: set[str]) -> Any:
    """Gives text the type that the tool's schema declares. Text that does not fit stays text."""
    if not isinstance(value, str):
        return value
    if not isinstance(value, _Untyped) and (not types or "string" in types):
        return value
    with suppress(*_UNREADABLE):
        read = _literal(value)
        kinds = {
            type(None): {"null"},
            bool: {"boolean"},
            int: {"integer", "number"},
            float: {"number"},
            list: {"array"},
            dict: {"object"},
        }.get(type(read), set())
        if kinds and (kinds & types or "string" not in types):
            return read
    return str(value)
