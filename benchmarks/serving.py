"""The server over HTTP: every request streams 256 tokens about a JPEG of 1,024 that no cache has seen.

python -m benchmarks.serving ernie-28b --out serving.json
python -m benchmarks.serving ernie-28b --layers 1 --scale 0.15    # a dry run, on a CPU too
python -m benchmarks.serving --chart serving.json serving.svg

It prints one JSON line a figure. The clients run in another process, and all start at once.
"""

import argparse
import gc
import json
import math
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import serving_clients
from benchmarks.generate import ON_GPU, build_for, seconds
from benchmarks.offline_processor import offline_processor
from benchmarks.workloads import SHAPES, spread_routing
from keenvl.server import process
from keenvl.server.app import create_app
from keenvl.server.limits import Queue
from keenvl.server.service import Service

CLIENTS = 192, 32, 8, 96  # the figures that matter most come first
NEW_TOKENS, SINGLE_RUNS = 256, 3
ITEM = {
    "description": {"type": "string", "maxLength": 60},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 999},
    "price": {"type": "number", "minimum": 0, "maximum": 100000, "multipleOf": 0.01},
    "currency": {"enum": ["EUR", "USD", "GBP"]},
}
# No answer can finish so many items, so each has as many tokens as without a schema.
SCHEMA = {
    "type": "array",
    "minItems": 64,
    "items": {"type": "object", "properties": ITEM, "required": list(ITEM), "additionalProperties": False},
}


@contextmanager
def serving(model: Any, processor: Any) -> Iterator[int]:
    """As `keenvl serve` runs it, but on a thread. Gives the port."""
    threads, interval = torch.get_num_threads(), sys.getswitchinterval()
    with closing(Service(model, processor, "model")) as service, socket.create_server(("127.0.0.1", 0)) as listener:
        server = process.http_server(create_app(service, Queue(512, 2**27)), "127.0.0.1", 0, "warning")
        process.prepare(model.device)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
            torch.set_num_threads(threads)
            sys.setswitchinterval(interval)
            gc.unfreeze()


def time_alone(model: Any, processor: Any, side: int, tokens: int, options: dict[str, Any]) -> dict[str, float]:
    """The medians of `generate`, with its inputs on the GPU already, and of making those. The server does both."""
    to_tensors = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    conversations, prompts = [serving_clients.messages(side, seed) for seed in range(SINGLE_RUNS + 1)], []

    def prepare() -> None:
        prompts.append(processor.apply_chat_template(conversations.pop(), **to_tensors).to(model.device))

    def generate() -> None:
        inputs = prompts.pop()
        out = model.generate(**inputs, max_new_tokens=tokens, eos_token_id=None, pad_token_id=0, **options)
        assert out.shape[1] == inputs["input_ids"].shape[1] + tokens

    prepare()
    generate()
    return {
        "processor_s": round(seconds(prepare, SINGLE_RUNS), 3),
        "median_s": round(seconds(generate, SINGLE_RUNS), 3),
    }


def summary(times: dict[str, Any]) -> dict[str, Any]:
    """Of the requests that were answered. Any others are counted, with the first one's cause."""
    answers = [answer for answer in times["answers"] if "error" not in answer]
    errors = [answer["error"] for answer in times["answers"] if "error" in answer]
    figures = {"requests": len(answers), "requests_per_s": round(len(answers) / times["seconds"], 2)}
    if errors:
        figures |= {"failed": len(errors), "error": errors[0]}
    if not answers:
        return figures
    latencies = sorted(answer["seconds"] for answer in answers)
    return figures | {
        "median_s": round(statistics.median(latencies), 3),
        "p95_s": round(latencies[int(0.95 * len(latencies))], 3),
        "median_first_token_s": round(statistics.median(answer["first_token"] for answer in answers), 3),
        "prompt_tokens": answers[0]["prompt_tokens"],
        "cached_tokens": sum(answer["prompt_tokens_details"]["cached_tokens"] for answer in answers),
        "fewest_new_tokens": min(answer["completion_tokens"] for answer in answers),
    }


def run(
    model: Any,
    shape: str,
    out: str | Path | None = None,
    scale: float = 1.0,
    clients: tuple[int, ...] = CLIENTS,
    time_limit: float = math.inf,
) -> list[dict[str, Any]]:
    """It evens out the model's routing, for good.

    The first of `clients` is also run with a schema. Any other is left out if it would end after `time_limit` seconds.
    """
    figures: list[dict[str, Any]] = []
    device, start = torch.cuda.get_device_name() if ON_GPU else "CPU", time.perf_counter()

    def report(work: str, values: dict[str, Any]) -> dict[str, Any]:
        elapsed = round(time.perf_counter() - start, 1)
        figures.append({"shape": shape, "device": device, "work": work, **values, "elapsed_s": elapsed})
        print(json.dumps(figures[-1]), flush=True)
        if out is not None:
            Path(out).write_text(json.dumps(figures, indent=1))
        return values

    processor, options = offline_processor(model.config), spread_routing(model)
    side = max(1, round(32 * scale)) * 2 * model.config.vision_config.patch_size
    tokens, (most, *others) = max(4, round(NEW_TOKENS * scale**2)), (max(2, round(it * scale)) for it in clients)
    alone = report("generate", time_alone(model, processor, side, tokens, options))["median_s"]

    command, pipe = [sys.executable, serving_clients.__file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child, serving(model, processor) as port:

        def load(count: int, rounds: int = 1, tokens: int = tokens, **more: Any) -> dict[str, Any]:
            fields = {"max_tokens": tokens, "temperature": options["temperature"], "stream": True, **more}
            fields |= {"stream_options": {"include_usage": True}, "generation_config": '{"eos_token_id": []}'}
            order = {"port": port, "side": side, "clients": count, "rounds": rounds, "fields": fields}
            print(json.dumps(order), file=child.stdin, flush=True)
            if not (line := child.stdout.readline()):
                raise RuntimeError("The clients' process failed; its error is above.")
            return {"clients": count, **summary(json.loads(line))}

        with_schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "items", "schema": SCHEMA}}}
        load(min(12, most), tokens=4)
        load(min(12, most), tokens=4, **with_schema)
        single = load(1, SINGLE_RUNS)
        report("plain", single | {"share_of_generate": round(alone / single.get("median_s", math.inf), 3)})
        plain, held = report("plain", load(most)), load(most, **with_schema)
        report("schema", held | {"share_of_plain": round(held["requests_per_s"] / plain["requests_per_s"], 3)})
        for count in others:
            expected = 1 + most / plain["requests_per_s"] * math.sqrt(
                count / most
            )  # smaller batches are less efficient
            if time.perf_counter() - start + expected < time_limit:
                report("plain", load(count))
    return figures


def draw_chart(figures: list[dict[str, Any]], path: str | Path) -> None:
    """Throughput against latency, with a point for each number of clients."""
    from matplotlib.figure import Figure

    chart = Figure(figsize=(6.4, 4), layout="constrained")
    axes = chart.subplots()
    points = sorted((it for it in figures if it["work"] == "plain" and it["requests"]), key=lambda it: it["clients"])
    axes.plot([it["median_s"] for it in points], [it["requests_per_s"] for it in points], "o-")
    for it in points:
        place = it["median_s"], it["requests_per_s"]
        axes.annotate(str(it["clients"]), place, xytext=(4, -13), textcoords="offset points", fontsize=9)
    axes.set(xlabel="Median time to the last token, s", ylabel="Requests/s", xlim=(0, None), ylim=(0, None))
    axes.set_title(f"{figures[0]['shape']} on {figures[0]['device']}, by number of clients")
    axes.grid(alpha=0.3)
    chart.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    work = parser.add_mutually_exclusive_group(required=True)
    work.add_argument("shape", nargs="?", choices=[shape for shape in SHAPES if shape.startswith(("ernie", "qwen"))])
    work.add_argument("--chart", nargs=2, metavar=("JSON", "PICTURE"), help="draw the figures of an earlier run")
    parser.add_argument("--out", help="a JSON file for the figures")
    parser.add_argument("--clients", type=int, nargs="+", default=CLIENTS)
    parser.add_argument("--layers", type=int, help="cut the decoder and the tower to this depth")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the pictures and the counts")
    arguments = parser.parse_args()
    if arguments.chart:
        draw_chart(json.loads(Path(arguments.chart[0]).read_text()), arguments.chart[1])
    else:
        model = build_for("keenvl", arguments.shape, arguments.layers)
        run(model, arguments.shape, arguments.out, arguments.scale, tuple(arguments.clients))


if __name__ == "__main__":
    main()
