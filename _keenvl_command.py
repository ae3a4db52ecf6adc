"""The `keenvl` console script.

It stands outside the package because `import keenvl` loads torch and transformers, which takes seconds. Help, the
version and a usage error need neither, so `keenvl/__init__.py` is run only when a command is about to start.
"""

import importlib.util
import sys


def main() -> None:
    spec = importlib.util.find_spec("keenvl")
    if spec is None or (loader := spec.loader) is None:
        sys.exit("keenvl: the package is missing. Install it again.")
    package = sys.modules["keenvl"] = importlib.util.module_from_spec(spec)

    from keenvl import cli

    cli.main(before_command=lambda: loader.exec_module(package))
