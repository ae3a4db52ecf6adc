import io
import sys

import pytest
import torch

from keenvl.cli import main


@pytest.fixture
def keenvl_command(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def run(*arguments, typed=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["keenvl", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode(errors="surrogateescape")), "utf-8"))
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run
