import gc
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tests and their ranks run side by side, and the models are tiny.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--need-vllm", action="store_true", help="fail, not skip, without vLLM")


def pytest_sessionstart(session):
    """The process that only hands out tests would hold the others up while it imports torch."""
    if not session.config.pluginmanager.has_plugin("dsession"):
        gc.disable()  # Imports make no garbage.
        session.config.pluginmanager.import_plugin("tests.plugin")


def pytest_collection_finish():
    gc.freeze()  # Every run ends with a collection, which would walk all of torch again.
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports every object that outlives Python as a leak.
