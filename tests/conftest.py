import importlib.util
import os
from functools import cache

import pytest
import torch
from hypothesis import settings

from rlexp.modeling.source import silence_libraries
from tests import tiny

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
silence_libraries()
torch.set_num_threads(1)  # tests run ranks side by side, and the models are tiny
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--need-vllm", action="store_true", help="fail, not skip, without vLLM")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
        (pytest.fail if item.config.getoption("--need-vllm") else pytest.skip)("needs vLLM")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Saves a tiny model of a family, once."""

    @cache
    def saved(family="llama", **options):
        return tiny.save(tmp_path_factory.mktemp(family), family, **options)

    return saved
