"""One recorded hash, whichever kernels torch and rlexp choose. Every machine must find it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu_check.recorded import HASHES, final_hash
from rlexp.modeling.exact import fusion
from rlexp.modeling.exact.fusion import Fused

# Without oneDNN, torch multiplies int8 in a plain loop, which is right on any processor.
RUN = """
import torch
from benchmarks.gpu_check.recorded import final_hash
from rlexp.modeling.exact import fusion, products

torch.backends.mkldnn.enabled = products.has_int8(torch.device("cpu"))
print("found", torch.backends.cpu.get_cpu_capability())
{}
"""
EACH_KERNEL = """
for int8 in (True, False):
    products.has_int8 = lambda device: int8
    print("found", final_hash("cpu", "float32"))
"""
COMPILED = """
fusion.SMALLEST, fusion.WORTH_COMPILING, compile, made = 2**9, 2**17, fusion._compiled, []
fusion._compiled = lambda plain, args: made.append((k := compile(plain, args)) is plain) or k
print("found", final_hash("cpu", "float32"), len(made) > 10, any(made))
"""
LEVELS = {"DEFAULT": ("SSE41", "SSE4_2"), "AVX2": ("AVX2", "AVX2"), "AVX512": ("ALL", "AVX512")}


def found_by(code, **variables):
    command, root = [sys.executable, "-c", RUN.format(code)], Path(__file__).parents[3]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("found ")]
    return [word for line in lines for word in line[1:]]


@pytest.mark.parametrize("dtype", HASHES)
def test_this_machine_finds_the_recorded_hash(dtype):
    assert final_hash("cpu", dtype) == HASHES[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_each_instruction_set_finds_it_on_either_product_kernel(level):
    best = torch.backends.cpu.get_cpu_capability()
    if level not in list(LEVELS)[: list(LEVELS).index(best) + 1 if best in LEVELS else 1]:
        pytest.skip(f"This processor has no {level}.")
    names = "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"
    variables = dict(zip(names, (level.lower(), *LEVELS[level]), strict=True))
    assert found_by(EACH_KERNEL, **variables) == [level, HASHES["float32"], HASHES["float32"]]


@pytest.mark.slow
def test_compiled_kernels_find_it():
    assert found_by(COMPILED)[1:] == [HASHES["float32"], "True", "False"]


@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, lambda *_: lambda values: values * 2.000001])
def test_a_kernel_that_cannot_be_built_or_changes_a_bit_is_not_used(monkeypatch, capsys, fault):
    monkeypatch.setattr(fusion, "_by_inductor", fault)
    monkeypatch.setattr(fusion, "_WARNINGS", type(fusion._WARNINGS)())
    double, values = Fused(lambda values: values * 2), torch.ones(fusion.WORTH_COMPILING)
    assert all(torch.equal(double(values), values + 1) for _ in range(2))
    assert capsys.readouterr().err.count("slower here, with the same results") == 1
