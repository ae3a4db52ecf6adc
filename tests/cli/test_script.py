"""The console script, in a process of its own."""

import subprocess
import sys
from pathlib import Path

import keenvl
from keenvl.cli import app

RUN = """
import sys, _keenvl_command
for arguments in sys.argv[1:]:
    sys.argv = ["keenvl", *arguments.split("|")]
    try:
        _keenvl_command.main()
    except SystemExit as error:
        print("exit", error.code, "torch" in sys.modules, hasattr(sys.modules["keenvl"], "Engine"))
"""


def run(*command_lines):
    """What it prints, and for each line its status, whether torch is loaded, and whether all of keenvl is."""
    root = Path(keenvl.__file__).parents[1]
    out = subprocess.check_output([sys.executable, "-c", RUN, *command_lines], cwd=root, text=True)
    return out, [line for line in out.splitlines() if line.startswith("exit ")]


def test_help_the_version_and_wrong_usage_do_not_import_torch():
    commands = [command.callback.__name__.replace("_", "-") for command in app.registered_commands]
    out, ends = run("--version", "--help", *(f"{command}|--help" for command in commands), "ocr|a.pdf")
    assert out.startswith(f"keenvl {keenvl.__version__}\n")
    assert out.count("Usage") == 1 + len(commands)
    assert ends == ["exit 0 False False"] * (2 + len(commands)) + ["exit 2 False False"]


def test_a_command_has_all_of_keenvl(ernie):
    """ERNIE's published config is read only once keenvl has registered its classes."""
    out, ends = run(f"plan|{ernie.folder}")
    assert ("nf4" in out, ends) == (True, ["exit 0 True True"])
