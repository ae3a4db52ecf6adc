"""The table and chart of docs/performance.md: keenvl beside transformers' own classes, eager and compiled.

    python -m benchmarks.table results.json --chart docs/decode.svg
    python -m benchmarks.table results.json --layers 2 --scale 0.1 --new-tokens 3    # a dry run, on a CPU too

It needs a GPU of 80 GB and about 10 minutes, most of them for torch.compile. Each figure goes into the results file as
it is measured, and those already there are not measured again.
"""

import argparse
import gc
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.generate import build_for, measure
from benchmarks.workloads import spread_routing

DECODE, FIRST_TOKEN = "decode_tok_s", "first_token_ms"
CONTENDERS = {"stock": "transformers", "stock-compiled": "transformers, compiled", "keenvl": "keenvl"}


class Row(NamedTuple):
    model: str
    shape: str
    rows: int
    figure: str
    floor: float  # on an H100, from 3.0 TB/s and 798 TFLOP/s

    @property
    def title(self) -> str:
        work = f"decode, {self.rows} row{'s' * (self.rows > 1)}, tok/s" if self.figure == DECODE else "first token, ms"
        return f"{self.model} {work}"

    def of(self, contender: str, results: dict[str, Any]) -> float | None:
        return results.get(f"{self.shape} x{self.rows} {contender}", {}).get(self.figure)


# A batch comes last for its shape, because evening out the routing changes the model.
TABLE = [
    Row("ERNIE 28B", "ernie-28b", 1, DECODE, 444),
    Row("ERNIE 28B", "ernie-28b", 1, FIRST_TOKEN, 30),
    Row("ERNIE 28B", "ernie-28b", 32, DECODE, 2190),
    Row("Qwen3-VL 30B", "qwen3-vl-30b", 1, DECODE, 485),
    Row("Qwen3-VL 2B", "qwen3-vl-2b", 1, DECODE, 840),
    Row("LightOnOCR", "lightonocr-1b", 1, DECODE, 2080),
    Row("LightOnOCR", "lightonocr-1b", 1, FIRST_TOKEN, 22),
]


def run(shape: str, contender: str, results: dict[str, Any], arguments: argparse.Namespace) -> None:
    missing = {row.rows for row in TABLE if row.shape == shape and row.of(contender, results) is None}
    if contender == "stock-compiled":
        missing &= {1}
    if not missing:
        return
    model = build_for(contender, shape, arguments.layers)
    for rows in sorted(missing):
        options = spread_routing(model) if rows > 1 else {}
        key = f"{shape} x{rows} {contender}"
        results[key] = measure(model, contender, rows, arguments.new_tokens, scale=arguments.scale, **options)
        arguments.results.write_text(json.dumps(results, indent=1))
        print(key, results[key], flush=True)


def markdown(results: dict[str, Any]) -> str:
    lines = [["Work", *CONTENDERS.values(), "Hardware's limit", "Share reached"], ["---"] + ["--:"] * 5]
    for row in TABLE:
        figures = [row.of(contender, results) for contender in CONTENDERS]
        ours = row.of("keenvl", results)
        share = "" if ours is None else f"{ours / row.floor if row.figure == DECODE else row.floor / ours:.0%}"
        lines.append([row.title, *("" if it is None else f"{it:,.0f}" for it in (*figures, row.floor)), share])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results: dict[str, Any], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in TABLE if (row.figure, row.rows) == (DECODE, 1)]
    axes = (figure := Figure(figsize=(7, 3.6), layout="constrained")).subplots()
    for place, (contender, colour) in enumerate(zip(CONTENDERS, ("#c4c9d0", "#7d8590", "#0b6bcb"), strict=True)):
        speeds = [row.of(contender, results) or 0 for row in rows]
        heights = [index + 0.27 * (place - 1) for index in range(len(rows))]
        bars = axes.barh(heights, speeds, 0.25, color=colour, label=CONTENDERS[contender])
        axes.bar_label(bars, [f"{speed:,.0f}" if speed else "" for speed in speeds], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.model for row in rows])
    axes.set_xlabel(f"Tokens a second at one row ({results['device']}, random weights)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "keenvl"}):
        figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON file to write, or to go on with")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    parser.add_argument("--classes", nargs="*", choices=CONTENDERS, default=list(CONTENDERS)[::-1])
    parser.add_argument("--new-tokens", type=int, default=65)
    parser.add_argument("--layers", type=int, help="cut the decoder and the tower to this depth")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply each picture's sides by this")
    arguments = parser.parse_args()

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    setting = {"device": device, **{name: vars(arguments)[name] for name in ("new_tokens", "layers", "scale")}}
    results = json.loads(arguments.results.read_bytes()) if arguments.results.exists() else setting
    if arguments.classes and not setting.items() <= results.items():
        parser.error(f"{arguments.results} holds figures for another device or workload than {setting}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        for contender in arguments.classes:
            for shape in dict.fromkeys(row.shape for row in TABLE):
                run(shape, contender, results, arguments)
                torch.compiler.reset()
                gc.collect()
    print(markdown(results))
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
