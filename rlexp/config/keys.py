"""Settings by their dotted keys, such as `train.lr`: which there are, and which have a trait."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from typing import Any, get_args, get_type_hints

from rlexp.config.algorithms import settings_types
from rlexp.config.schema import AlgorithmConfig, Config, HashedAs, Trait
from rlexp.errors import did_you_mean


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def all_keys() -> list[str]:
    return list(dict.fromkeys(key for key, _, _ in _declared(Config)))


@cache
def keys_with(trait: Trait) -> tuple[str, ...]:
    """Returns the settings and sections that declare the trait."""
    found = (
        key
        for key, _, hint in _declared(Config)
        if any(isinstance(each, Trait) and trait in each for each in _marks(hint))
    )
    return tuple(dict.fromkeys(found))


@cache
def hashed_keys() -> dict[str, str]:
    """Returns the name of the fingerprint of each setting that has one."""
    marks = ((key, each) for key, _, hint in _declared(Config) for each in _marks(hint))
    return {key: mark.fingerprint for key, mark in marks if isinstance(mark, HashedAs)}


@cache
def has_trait(key: str, trait: Trait) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in keys_with(trait))


@cache
def schema_defaults(algorithm: str | None, backend: str | None, adapter: str) -> dict[str, Any]:
    """Returns the defaults that the schema states, for these options of the groups."""
    options = frozenset({algorithm, backend, adapter})
    return {
        key: field.default
        for key, field, _ in _declared(Config, options=options)
        if field.default is not MISSING and not is_dataclass(field.default)
    }


def unknown_key(key: str) -> str:
    """Returns the message for a key that the chosen settings lack."""
    known = all_keys()
    if key in known and key.startswith("adapter."):
        return f"{key} applies only to an adapter. Add adapter=lora."
    if key in known:
        return f"{key} does not apply to the chosen {key.split('.')[0]}."
    elsewhere = [other for other in known if other.split(".")[-1] == key.rsplit(".", 1)[-1]]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, known)
    return f"There is no setting {key}.{hint or ' `rlexp --help` lists them.'}"


def _declared(
    schema: Any, prefix: str = "", options: frozenset[str | None] | None = None
) -> Iterator[tuple[str, Field[Any], Any]]:
    """Yields each key, its field and its annotation. `options` picks among a group's classes."""
    hints = get_type_hints(schema, include_extras=True)
    for field in fields(schema):
        yield prefix + field.name, field, hints[field.name]
        classes = list(_sections(hints[field.name]))
        for each in classes:
            if options is None or len(classes) == 1 or options & _option_names(each):
                yield from _declared(each, f"{prefix}{field.name}.", options)


def _marks(hint: Any) -> list[Any]:
    """Returns all that annotates a type, also inside a union such as `Annotated[...] | None`."""
    return [mark for each in get_args(hint) for mark in (each, *_marks(each))]


def _sections(hint: Any) -> Iterator[type]:
    if hint is AlgorithmConfig:
        yield from dict.fromkeys([hint, *settings_types().values()])
    elif isinstance(hint, type) and is_dataclass(hint):
        yield hint
    for each in get_args(hint):
        yield from _sections(each)


def _option_names(schema: type) -> set[str]:
    return set(get_args(get_type_hints(schema)["name"]))
