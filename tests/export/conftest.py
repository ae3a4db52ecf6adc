import os
import shutil
from functools import cache
from pathlib import Path

import pytest

from keenvl.export import export_gguf

from . import tiny_models

INSTALLED_BY_CI = Path(__file__).parents[2] / ".tools/llama.cpp/bin"


@pytest.fixture
def llama_cpp(monkeypatch):
    """Puts llama.cpp on the PATH, or skips the test."""
    if INSTALLED_BY_CI.is_dir():
        monkeypatch.setenv("PATH", f"{INSTALLED_BY_CI}{os.pathsep}{os.environ['PATH']}")
    # The other core is for the other test worker.
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    if not shutil.which("llama-server"):
        give_up = pytest.fail if os.environ.get("KEENVL_REQUIRE_LLAMA_CPP") else pytest.skip
        give_up("llama.cpp is not installed: put llama-server on the PATH, or install it as .ci/run does")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A variant's checkpoint by name, built once. Tests must not change it."""

    @cache
    def build(variant):
        folder = tmp_path_factory.mktemp("checkpoint") / variant
        folder.mkdir()
        return getattr(tiny_models, variant)(folder)

    return build


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda variant: shutil.copytree(tiny(variant).folder, tmp_path / variant)


@pytest.fixture(scope="session")
def exported(tiny, tmp_path_factory):
    """A variant's float32 export by name, written once."""

    @cache
    def export(variant):
        out = tmp_path_factory.mktemp("gguf")
        return export_gguf(tiny(variant).folder, out, type="f32", text_only=variant == "ernie")

    return export
