"""Read a folder of PDFs with granite-docling's published weights, in float32. It prints one JSON line a document.

python -m benchmarks.documents FOLDER            # the distance of each NAME.pdf's text from NAME.md
python -m benchmarks.documents FOLDER --stock    # and from what transformers with docling-core gives
python -m benchmarks.documents FOLDER --drafts   # instead, each page's decoding time with and without drafts

A distance is the number of words to insert, delete or replace, over the longer text's number. Markup is left out.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

import keenvl
from benchmarks.drafts import kept_a_step
from keenvl.ocr.options import Options
from keenvl.ocr.reading import Job, Reader

MODEL = "ibm-granite/granite-docling-258M"


def distance(text: str, reference: str) -> float:
    ours, theirs = (re.findall(r"\w+", re.sub(r"<!--.*?-->", "", it)) for it in (text, reference))
    row = list(range(len(theirs) + 1))
    for count, word in enumerate(ours, start=1):
        above, row = row, [count]
        for at, other in enumerate(theirs):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[-1] + 1))
    return round(row[-1] / max(1, len(ours), len(theirs)), 4)


def stock_pages(source: Path, device: str) -> Iterator[str]:
    processor = transformers.Idefics3Processor.from_pretrained(MODEL)
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32).to(device)
    for page in keenvl.load_pages(source, dpi=144, longest_edge=2048):
        content = [{"type": "image"}, {"type": "text", "text": "Convert this page to docling."}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=[page], return_tensors="pt").to(device)
        tokens = model.generate(**inputs, max_new_tokens=4096, use_cache=True)[0, inputs["input_ids"].shape[1] :]
        doctags = DocTagsDocument.from_doctags_and_image_pairs([processor.decode(tokens)], [page])
        yield DoclingDocument.load_from_doctags(doctags).export_to_markdown()


def time_drafts(folder: Path, model: Any, processor: Any) -> None:
    """A page at a time, from its first token to its last. The second run finds the prompt in the cache."""
    reader, totals = Reader(model, processor, Options(), Options().recipe(model.config, processor)), [0.0, 0.0]
    with keenvl.Engine(model) as engine:
        for task in (task for source in sorted(folder.glob("*.pdf")) for task in reader._render(Job(source))):
            inputs, results, seconds = reader._inputs(task.image), [], []
            for settings in ({}, reader._draft(task)):
                answer = engine.submit(inputs, max_new_tokens=4096, **settings)
                times = [time.perf_counter() for _ in answer]
                results.append(answer.result())
                seconds.append(round(times[-1] - times[0], 1))
            totals = [total + own for total, own in zip(totals, seconds, strict=True)]
            line = {"document": task.job.source.name, "page": task.page, "tokens": len(times), "seconds": seconds}
            line |= {"is_same": results[0].generated_tokens == results[1].generated_tokens}
            print(json.dumps(line | {"kept_a_step": round(kept_a_step(results[1:]), 2)}), flush=True)
    print(json.dumps({"times_as_fast": round(totals[0] / totals[1], 2)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--drafts", action="store_true")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).to(device)
    processor, start = keenvl.AutoProcessor.from_pretrained(MODEL), time.perf_counter()
    if arguments.drafts:
        return time_drafts(arguments.folder, model, processor)
    documents = list(keenvl.ocr(arguments.folder, model, processor))
    print(json.dumps({"seconds": round(time.perf_counter() - start, 1), "device": device}))
    for document in documents:
        pages, reference = document.pages, document.source.with_suffix(".md").read_text(encoding="utf-8")
        line = {"document": document.source.name, "tokens": [page.tokens for page in pages]}
        line |= {"flags": [page.flags for page in pages], "distance": distance(document.markdown, reference)}
        print(json.dumps(line), flush=True)
    for document in documents if arguments.stock else ():
        pairs = zip(document.pages, stock_pages(document.source, device), strict=True)
        found = [{"is_same": page.text == stock, "distance": distance(page.text, stock)} for page, stock in pairs]
        print(json.dumps({"document": document.source.name, "against_transformers": found}), flush=True)


if __name__ == "__main__":
    main()
