"""The examples that read the invoice, on the published weights that they name."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTED = {
    "auto_model": "1,284.50",
    "pipeline": "1,284.50",
    "engine": "1,284.50",
    "structured_output": "Invoice(total_due=1284.5)",
    "ocr": "1,284.50",
}


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.parametrize("name", PRINTED)
def test_an_example_gives_the_total(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert PRINTED[name] in capsys.readouterr().out
