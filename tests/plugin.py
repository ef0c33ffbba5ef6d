"""The fixtures and hooks that all tests share. conftest.py loads them."""

import importlib.util
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from rlexp.modeling import probe
from rlexp.modeling.source import silence_libraries
from rlexp.rewards.calling import RewardHost
from rlexp.rewards.process import GradingProcess
from rlexp.tracking import git
from tests import oracle, tiny
from tests.commands import DIGITS
from tests.fixtures.rewards import digits
from tests.ranks import layout_overrides, parse, start_ranks

torch.set_num_threads(1)
silence_libraries()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        (pytest.fail if item.config.getoption("--need-vllm") else pytest.skip)("needs vLLM")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def shared_ranks(item):
    """Returns how many of the shared ranks a test needs, and on which device."""
    layout = getattr(item, "callspec", None) and item.callspec.params.get("layout")
    if "ranks_of" not in item.fixturenames or layout == "tp1":
        return None
    return parse(layout).ranks if layout else 2, "cuda" if "cuda" in (layout or "") else "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps together, on one of pytest's workers, the tests that share something slow to start.

    `make test` starts no Ray, and downloads nothing.
    """
    for item in items:
        needs = shared_ranks(item)
        if any(map(item.get_closest_marker, ("hub", "extra"))) or needs:
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("xdist_group"):
            group = "{}_{}_ranks".format(*needs) if needs else item.module.__name__
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: shared_ranks(item) or ())


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Saves a tiny model of a family, once."""

    @cache
    def saved(family="llama", **options):
        return tiny.save(tmp_path_factory.mktemp(family), family, **options)

    return saved


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory):
    """Saves a random PEFT adapter for a model's folder, once."""

    @cache
    def saved(base):
        return oracle.save_adapter(base, tmp_path_factory.mktemp("adapter"))

    return saved


@pytest.fixture(scope="session", autouse=True)
def _usual_reward_needs_no_process():
    """Most runs use one harmless reward, and would start two processes for it. Others still do."""
    start = GradingProcess.start

    @cache
    def stand_in(recipe):
        (part,) = recipe.parts
        code = replace(part.code, supplied=SimpleNamespace(function=digits), sources={})
        host = RewardHost(replace(recipe, parts=(replace(part, code=code),)))
        return SimpleNamespace(ask=lambda _, method, *a: method(host, *a), was_signalled=False)

    def start_unless_usual(self):
        named = [f"dataset.reward={p.code and p.code.module}:{p.name}" for p in self._recipe.parts]
        return stand_in(self._recipe) if named == [DIGITS] else start(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GradingProcess, "start", start_unless_usual)
        yield


@pytest.fixture(scope="session", autouse=True)
def _this_clone_counts_as_clean():
    """Every run would record the edits that are being tested. Other repositories are real."""
    ask, root = git._git, Path(__file__).parents[1]
    once = cache(lambda folder, *words: "" if words[0] == "diff" else ask(folder, *words))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            git, "_git", lambda at, *w: (once if at.is_relative_to(root) else ask)(at, *w)
        )
        yield


@pytest.fixture
def fresh_probe():
    """For a test that changes the code which the probe tries."""

    def forget():
        for cached in (probe.find_fault, probe.whole_kinds, probe.follows_routes, probe._trial):
            cached.cache_clear()

    forget()
    yield
    forget()


class RankPool:
    """Starting ranks takes longer than most tests, so one set serves all that need that many."""

    def __init__(self):
        self._stack, self._started = ExitStack(), {}

    def team(self, count, device="cpu"):
        if (count, device) not in self._started:
            self.close()
            self._started[count, device] = self._stack.enter_context(start_ranks(count, device))
        return self._started[count, device]

    def close(self):
        self._stack.close()
        self._started.clear()


_POOL = pytest.StashKey[RankPool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """The next test may start a Ray of its own."""
    try:
        return (yield)
    finally:
        if _POOL in item.config.stash and not (nextitem and shared_ranks(nextitem)):
            item.config.stash[_POOL].close()


@pytest.fixture
def ranks_of(request):
    pool = request.config.stash.setdefault(_POOL, RankPool())
    return lambda count, device="cpu": pool.team(count, device).trainer


@pytest.fixture
def on_layout(layout, ranks_of, request, monkeypatch):
    """Returns the overrides of the test's `layout`, whose runs then use the shared ranks."""

    def launch(placement):
        return nullcontext(request.config.stash[_POOL].team(placement.ranks, placement.device))

    monkeypatch.setattr("rlexp.runtime.clients.launch", launch)
    return layout_overrides(layout)
