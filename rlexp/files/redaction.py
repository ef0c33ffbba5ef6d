"""Keeps secrets out of what a run records, since run folders get shared."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

REDACTED = "<redacted>"
PRIVATE_FILES = (
    ".env*",
    "*.env",
    ".netrc",
    "*.pem",
    "*.key",
    "id_rsa*",
    "*credential*",
    "*secret*",
)

_PLAIN = r"secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|private|secret)[_-]?key"
_NAME = rf"(?:token|{_PLAIN})"
_SECRET_VARIABLE = re.compile(rf"(?i)(?:^|_)(?:{_NAME}|key)(?:_|$)")
# In settings, most keys that end in `token` name a tokenizer's, and a resume needs those.
_SECRET_KEY = re.compile(rf"(?i)(?:{_PLAIN}|(?:^|(?:hf|hub|api|auth|access|bearer)_?)token)$")
_VALUE = r"""[^\s"'<\[{][^\s"']{7,}"""  # A special token such as <|im_end|> is none.
_BARE = r"""[\w+/~!@#$%^&*=.:-]{8,}(?=[\s,;}"']|$)"""  # a value with no quotes
_IS = r"""["']?\s*[:=]\s*"""
_NO_WORDS = r"""(?=(?:[^"'\d]*\d){3}|[^"'_]{20})"""  # unlike a column's name, as in `prompt_key`
_PRIVATE_VARIABLES = "RLEXP_PRIVATE_VARIABLES"  # names more of them, to child processes too
ENV_SET = re.compile(r"(\bhydra\.job\.env_set\b[\w.]*=).+")  # an override, up to its value
# In each of these, what follows the first group is the secret.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"""((?:(?i:{_NAME})|_KEY)["']?\]?\s*(?::\s*str\s*=|[:=,])\s*["']){_VALUE}(?=["'])""",
        rf"(?i)({_NAME}(?:=|: ?| = ))(?=\S*\d)[\w+/~!@#$%^&*=-]{{8,}}(?=[\s,}}]|$)",
        rf"""((?i:\bkey){_IS}["'])(?=[^"']*\d|[^"']{{16}}){_VALUE}(?=["'])""",
        rf"""((?i:_key){_IS}["']){_NO_WORDS}{_VALUE}(?=["'])""",
        rf"(\b[A-Z][A-Z\d_]*_KEY(?:=|: ?| = (?![A-Za-z]+[_.][A-Za-z_.]+\b))){_BARE}",
        rf"([?&](?i:key|{_NAME})=){_BARE}",
        ENV_SET,
        r"(://)[^\s/@\"']+(?=@)",
        r"(\bBearer )[\w.~+/=-]{8,}",
        r"()\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza|wandb_v1_)[\w-]{16,}",
        r"()\bAKIA[0-9A-Z]{16}\b",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END|\Z)",
    )
]


def redact(text: str, known: Iterable[str] = ()) -> str:
    """Hides `known` secrets, those in the environment, and what looks like a credential."""
    text = without_secret_variables(text)
    for value in known:
        text = text.replace(value, REDACTED)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def without_secret_variables(text: str) -> str:
    private = os.environ.get(_PRIVATE_VARIABLES, "").split()
    for name, value in os.environ.items():
        if len(value) >= 8 and value[0] != "/" and (name in private or is_secret_variable(name)):
            text = text.replace(value, REDACTED)
    return text


def keep_private(names: Iterable[str]) -> None:
    """Treats these environment variables as secrets, whatever they are called."""
    os.environ[_PRIVATE_VARIABLES] = " ".join(names)


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name))


def without_secrets(settings: Any) -> Any:
    """Hides settings such as `backend.engine_args.hf_token`, and leaves all others resumable."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: REDACTED if _is_secret(key, value) else without_secrets(value)
        for key, value in settings.items()
    }


def secret_values(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from secret_values(value)
        elif _is_secret(key, value):
            yield value


def _is_secret(key: object, value: object) -> bool:
    return isinstance(value, str) and len(value) > 3 and bool(_SECRET_KEY.search(str(key)))
