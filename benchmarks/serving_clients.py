"""The clients of `benchmarks.serving`, in their own process. Each line in is a load, and each line out its times."""

import asyncio
import base64
import io
import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image

QUESTION = "List each item on this invoice, with its quantity, its price and its currency."


def jpeg_uri(side: int, seed: int) -> str:
    """Smooth shapes with some grain, which compress about as a photograph does."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 240, (48, 48, 3), dtype=np.uint8)).resize((side, side))
    pixels = np.asarray(shapes) + random.integers(0, 16, (side, side, 1), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def messages(side: int, seed: int) -> list[dict[str, Any]]:
    picture = {"type": "image_url", "image_url": {"url": jpeg_uri(side, seed)}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": QUESTION}]}]


async def ask(port: int, body: bytes) -> dict[str, Any]:
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    first_token, last = None, b"{}"
    async for line in reader:  # an event is one line, and lies within one chunk
        if line.startswith((b"data: {", b'{"error"')):
            first_token, last = first_token or time.perf_counter() - start, line
    writer.close()
    event = json.loads(last.removeprefix(b"data: "))
    if "usage" not in event:
        return {"error": event.get("detail", "The stream ended early.")}
    return {"seconds": time.perf_counter() - start, "first_token": first_token, **event["usage"]}


async def run(port: int, bodies: list[bytes], clients: int) -> dict[str, Any]:
    async def client(own: list[bytes]) -> list[dict[str, Any]]:
        return [await ask(port, body) for body in own]

    start = time.perf_counter()
    answers = await asyncio.gather(*(client(bodies[number::clients]) for number in range(clients)))
    return {"seconds": time.perf_counter() - start, "answers": list(itertools.chain(*answers))}


def main() -> None:
    seeds = itertools.count(1000)
    for load in map(json.loads, sys.stdin):

        def body(seed: int, load: dict[str, Any] = load) -> bytes:
            return json.dumps(load["fields"] | {"messages": messages(load["side"], seed)}).encode()

        with ThreadPoolExecutor() as threads:
            bodies = list(threads.map(body, itertools.islice(seeds, load["clients"] * load["rounds"])))
        print(json.dumps(asyncio.run(run(load["port"], bodies, load["clients"]))), flush=True)


if __name__ == "__main__":
    main()
