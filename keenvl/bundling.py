"""Putting this package's source beside a checkpoint, for `trust_remote_code=True` where it is not installed.

transformers takes remote code as flat files only, so `keenvl.a.b` becomes `keenvl__a__b.py` and imports are rewritten.
"""

import ast
import json
import sys
from pathlib import Path

from keenvl.saving import Replacement

PACKAGE = "keenvl"
ENTRY = f"{PACKAGE}__integrations__bundled"
RUNS_FROM_BUNDLE = __name__.rpartition(".")[2] == f"{PACKAGE}__bundling"
_CODE = f"{PACKAGE}__*.py"
_MODEL_CLASSES = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")
_ALWAYS_THERE = {*sys.stdlib_module_names, "torch", "transformers", "numpy", "safetensors", "PIL"}


def _source_of(module: str) -> str:
    path = Path(__file__).parent.joinpath(*module.split(".")[1:])
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")


def _flatten(source: str) -> tuple[str, set[str]]:
    """The source with its imports rewritten, and the modules of this package that it imports."""
    lines, needed = source.splitlines(), set()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.Import, ast.ImportFrom))]
    for node in sorted(imports, key=lambda node: node.lineno, reverse=True):
        module = node.names[0].name if isinstance(node, ast.Import) else node.module or ""
        root, indent, statement = (
            module.partition(".")[0],
            " " * node.col_offset,
            slice(node.lineno - 1, node.end_lineno),
        )
        if root == PACKAGE:
            needed.add(module)
            lines[statement.start] = lines[statement.start].replace(module, "." + module.replace(".", "__"), 1)
        elif root not in _ALWAYS_THERE:
            # transformers refuses a file unless all it imports is installed, except what is imported in a `try`.
            guarded = ["    " + line for line in lines[statement]]
            lines[statement] = [f"{indent}try:", *guarded, f"{indent}except ImportError:", f"{indent}    raise"]
    return "\n".join(lines) + "\n", needed


def _code_files() -> dict[str, str]:
    if RUNS_FROM_BUNDLE:
        return {file.name: file.read_text(encoding="utf-8") for file in Path(__file__).parent.glob(_CODE)}
    files, waiting = {}, {ENTRY.replace("__", ".")}
    while waiting:
        module = waiting.pop()
        if (name := module.replace(".", "__") + ".py") not in files:
            files[name], needed = _flatten(_source_of(module))
            waiting |= needed
    return files


def has_code(folder: Path) -> bool:
    return (folder / f"{ENTRY}.py").is_file()


def _write_code(change: Replacement) -> None:
    for copied in change.staging.glob(_CODE):  # from another bundle
        copied.unlink()
    for name, source in _code_files().items():
        (change.staging / name).write_text(source, encoding="utf-8")
    change.supersede(lambda name: Path(name).match(_CODE))


def _link_code(change: Replacement) -> None:
    """Point the `auto_map` of each config at the bundled code."""
    for name in ("config.json", "processor_config.json", "preprocessor_config.json"):
        if not (file := change.latest(name)).is_file():
            continue
        values = json.loads(file.read_bytes())
        auto_map = values.setdefault("auto_map", {})
        auto_map["AutoProcessor"] = f"{ENTRY}.BundledProcessor"
        if name == "config.json":
            models = [*_MODEL_CLASSES, *(auto for auto in auto_map if auto.startswith("AutoModel"))]
            auto_map |= dict.fromkeys(models, f"{ENTRY}.BundledModel") | {"AutoConfig": f"{ENTRY}.BundledConfig"}
        (change.staging / name).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def add_code(change: Replacement, asked: bool = False) -> None:
    """Add the code if asked to, and keep a bundle a bundle: one that is saved into, or one whose code is running."""
    if asked or RUNS_FROM_BUNDLE:
        _write_code(change)
    if has_code(change.staging) or has_code(change.target):
        _link_code(change)
