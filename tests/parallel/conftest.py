"""Starting ranks takes longer than most tests, so one set serves all that need that many."""

from contextlib import ExitStack

import pytest

from rlexp.config.schema import ParallelismConfig
from tests.ranks import start_ranks


def parse(name):
    return ParallelismConfig.of(
        **{part[:2]: int(part[2:]) for part in name.split() if part != "cuda"}
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def needs(item):
        layout = getattr(item, "callspec", None) and item.callspec.params.get("layout")
        return "cuda" in (layout or ""), parse(layout).ranks if layout else 2

    places = [i for i, item in enumerate(items) if "ranks_of" in item.fixturenames]
    for place, item in zip(places, sorted((items[i] for i in places), key=needs), strict=True):
        items[place] = item


@pytest.fixture(scope="package")
def ranks_of():
    with ExitStack() as stack:
        started = {}

        def reused(count, device="cpu"):
            if (count, device) not in started:
                stack.close()
                started.clear()
                started[count, device] = stack.enter_context(start_ranks(count, device))
            return started[count, device]

        yield reused
