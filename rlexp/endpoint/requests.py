"""A request and its reply, in one form for both APIs, and the fields that both APIs have."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rlexp.datasets.messages import Conversation, Message
from rlexp.datasets.picture_marks import joined
from rlexp.datasets.tools import Tool
from rlexp.files.pictures import Picture, PictureError

Json = dict[str, Any]
Positive = Annotated[int, Field(gt=0)]
Text = Annotated[str, Field(min_length=1, max_length=1000)]

_TYPES = ("str", "bool", "_Schema")  # by which pydantic names a union's members


class RequestError(Exception):
    """A refusal, which the client gets in OpenAI's form."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def unsupported(param: str, reason: str) -> NoReturn:
    raise RequestError(f"{param} is not supported: {reason}.", param, "unsupported_parameter")


@dataclass(frozen=True)
class ChatRequest:
    messages: Conversation  # as in Chat Completions, and each content is one text
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str = ""  # if it must be that one
    parallel_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    choices: int = 1
    seed: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # such as the temperature
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Choice:
    """One reply of the model's. A request that is repeated gets the same object."""

    id: str
    message: Message  # its calls have ids, and arguments as text
    is_cut_off: bool
    prompt_tokens: int
    tokens: int
    was_delivered: bool = False  # The server sets it, if the client is still there to get it.


@dataclass(frozen=True)
class Exchange:
    """A request whose client waits. Any thread may settle its reply."""

    request: ChatRequest
    reply: Future[Sequence[Choice]] = field(default_factory=Future)


def identifier(kind: str, *parts: object) -> str:
    """Returns an id that repeats from run to run, since an agent may put it in a prompt."""
    return kind + hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


class _Schema(BaseModel):
    """The parts of a JSON Schema by which a call's arguments get their types."""

    type: str | list[str] | None = None
    properties: dict[str, "_Schema | bool"] | None = None
    any_of: list["_Schema | bool"] = Field([], alias="anyOf")
    one_of: list["_Schema | bool"] = Field([], alias="oneOf")


class _Function(BaseModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: _Schema | None = None


class Body(BaseModel):
    """A field that is not declared is refused unless it is null, so that none is ignored."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None  # Any name gets the one model.
    stream: bool | None = None
    stream_options: Json | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: int | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: Text | Annotated[list[Text], Field(max_length=64)] | None = None
    # These two are vLLM's.
    top_k: int | None = None
    chat_template_kwargs: Json | None = None
    # These change no reply.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            read = cls.model_validate_json(body)
        except ValidationError as error:
            raise _explained(error) from None
        if others := [
            name for name, value in (read.model_extra or {}).items() if value is not None
        ]:
            name = f"{others[0]:.80}"
            raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return read

    def request(
        self,
        messages: Conversation,
        tools: list[Tool],
        max_tokens: int | None,
        settings: Json,
        choices: int = 1,
    ) -> ChatRequest:
        """Adds the fields that both APIs have to those that one of them has read."""
        if self.top_logprobs:
            unsupported("top_logprobs", "log-probabilities are not returned")
        given = self.tool_choice or "auto"
        choice = "required" if isinstance(given, dict) else given
        required = _required_tool(given, tools) if isinstance(given, dict) else ""
        if choice == "required" and not tools:
            raise RequestError(
                "tool_choice asks for a call, and there are no tools.", "tool_choice"
            )
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return ChatRequest(
            messages,
            tools,
            choice,
            required,
            self.parallel_tool_calls is not False,
            max_tokens,
            (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            choices,
            self.seed,
            {name: value for name, value in (sampling | settings).items() if value is not None},
            self.chat_template_kwargs or {},
        )


def function_tool(index: int, kind: object, function: object) -> Tool:
    """Checks a tool, and returns it with its schema as the client wrote it."""
    if kind != "function":
        unsupported(
            f"tools[{index}].type", f"only functions can be tools, and this is {kind!r:.80}"
        )
    try:
        _Function.model_validate(function)
    except ValidationError as error:
        raise _explained(error, f"tools[{index}]") from None
    return {"type": "function", "function": function}


def text_of(content: str | list[Json] | None, param: str) -> str:
    """Joins a message's parts into a text, which carries any pictures."""
    if not isinstance(content, list):
        return content or ""
    return joined([_part(part, f"{param}[{index}]") for index, part in enumerate(content)])


def _part(part: Json, param: str) -> str | Picture:
    if isinstance(text := part.get("text", part.get("refusal")), str):
        return text
    image = part.get("image_url")
    if not isinstance(address := image.get("url") if isinstance(image, dict) else image, str):
        unsupported(
            param, f"only text and image_url are read, and this is {part.get('type')!r:.80}"
        )
    try:
        return Picture.of_address(address)
    except PictureError as error:
        raise RequestError(f"{param} {error}.", param, "invalid_image") from None


def check_format(param: str, form: Json | None) -> None:
    if form and form.get("type") != "text":
        unsupported(param, "sampling is never constrained. Ask for the form in a prompt or a tool")


def _required_tool(choice: Json, tools: Sequence[Tool]) -> str:
    if choice.get("type") != "function":
        unsupported("tool_choice", "it can be auto, none, required, or one function")
    named = choice.get("function")
    name = (named if isinstance(named, dict) else choice).get("name")
    if name not in [tool["function"]["name"] for tool in tools]:
        raise RequestError(f"tool_choice names {name!r:.80}, which is no tool.", "tool_choice")
    return str(name)


def _explained(error: ValidationError, within: str = "") -> RequestError:
    """Names the deepest fault, since a union reports one for each of its members."""
    fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    steps = [step for step in fault["loc"] if str(step).isidentifier() or isinstance(step, int)]
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps if s not in _TYPES)
    param = (within + path).lstrip(".") or None
    return RequestError(f"{param or 'The request'}: {fault['msg']}.", param)
