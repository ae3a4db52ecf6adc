"""Ask about a picture with the Auto classes, then ask a follow-up that reuses the cache.

python examples/auto_model.py [MODEL]
"""

import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText, DynamicCache

import keenvl

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
processor = keenvl.AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, device_map="auto")

invoice = {"type": "image", "path": Path(__file__).with_name("invoice.png")}
messages, cache = [], DynamicCache()
for pictures, question in [([invoice], "What is the total due?"), ([], "What is the invoice number?")]:
    messages.append({"role": "user", "content": [*pictures, {"type": "text", "text": question}]})
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    tokens = model.generate(**inputs, cache=cache, max_new_tokens=64)
    answer = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
    messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    print(question, answer, sep="\n")
