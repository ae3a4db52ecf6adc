"""Ask several questions about one picture at once. They share its encoding and its cache, and are batched.

python examples/engine.py [MODEL]
"""

import asyncio
import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText

import keenvl

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
processor = keenvl.AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, device_map="auto")
invoice = {"type": "image", "path": Path(__file__).with_name("invoice.png")}


def submit(engine: keenvl.Engine, question: str):
    messages = [{"role": "user", "content": [invoice, {"type": "text", "text": question}]}]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    return engine.submit(inputs, max_new_tokens=32)


async def ask(engine: keenvl.Engine, question: str) -> None:
    answer = await asyncio.to_thread(submit, engine, question)  # reading a picture would hold up the event loop
    result = await answer  # or `async for token in answer`
    print(f"{question} {result.text.strip()} ({result.cached_tokens} of {len(result.prompt_ids)} tokens shared)")


async def main() -> None:
    questions = ["What is the total due?", "What is the invoice number?", "What is the date?"]
    with keenvl.Engine(model, processor) as engine:
        await asyncio.gather(*(ask(engine, question) for question in questions))


asyncio.run(main())
