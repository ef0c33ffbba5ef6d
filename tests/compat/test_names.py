"""Every released name is still there, and takes the arguments that it took."""

import dataclasses
import importlib
import importlib.util
import inspect
from collections import defaultdict
from pathlib import Path

import pytest

RELEASED = defaultdict(list)
for line in (
    (Path(__file__).parents[1] / "fixtures/released_names.txt").read_text().splitlines()[1:]
):
    module, _, rest = line.partition(":")
    RELEASED[module].append(rest.split())


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_keeps_its_names(module):
    for path, *arguments in RELEASED[module]:
        name, _, member = path.partition(".")
        thing = getattr(importlib.import_module(module), name)
        if dataclasses.is_dataclass(thing) and member in thing.__dataclass_fields__:
            continue
        thing = getattr(thing, member) if member else thing
        if arguments:
            assert_takes(inspect.signature(thing), arguments, path)


def assert_takes(signature, arguments, path):
    star = arguments.index("*") if "*" in arguments else len(arguments)
    positional, keywords = arguments[:star], arguments[star + 1 :]
    for chosen in (lambda each: True, lambda each: not each.endswith("=")):
        by_place, by_name = (
            [a.rstrip("=") for a in part if chosen(a)] for part in (positional, keywords)
        )
        bound = signature.bind(*by_place, **{name: name for name in by_name}).arguments
        assert all(bound.get(name, name) == name for name in by_place), path
        signature.bind(**dict.fromkeys(by_place + by_name))


def test_an_unknown_name_is_still_an_error():
    with pytest.raises(ImportError):
        from rlexp.runtime.policy import Polcy  # noqa: F401
    assert importlib.util.find_spec("rlexp.runtime.polcy") is None
