import functools
import os

import pytest
import torch

# Triton reads this when a kernel is defined. Without a GPU the kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

VARIANTS = ["ernie", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "lightonocr"]
VARIANTS += [pytest.param(name, marks=pytest.mark.slow) for name in ("gemma4_moe", "qwen3_5_moe")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float32_cpu(monkeypatch):
    """No accelerator and no bf16 instructions, so that the default dtype is float32 on any machine."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    from tests.support.tiny import write_tiny

    return functools.cache(lambda family: write_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(params=os.environ.get("KEENVL_TINY", "").split() or VARIANTS)
def tiny(request, tiny_of):
    """Each family in turn, or the variants that KEENVL_TINY names."""
    return tiny_of(request.param)


@pytest.fixture
def ernie(tiny_of):
    return tiny_of("ernie")
