"""Answer a batch that mixes a picture and plain text with transformers' pipeline.

python examples/pipeline.py [MODEL]
"""

import sys
from pathlib import Path

import transformers

import keenvl  # noqa: F401 (registers its classes)

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
answer = transformers.pipeline("image-text-to-text", model=name, device_map="auto")

invoice = {"type": "image", "path": Path(__file__).with_name("invoice.png")}
chats = [
    [{"role": "user", "content": [invoice, {"type": "text", "text": "What is the total due?"}]}],
    [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}],
]
for (result,) in answer(text=chats, batch_size=2, max_new_tokens=32, return_full_text=False):
    print(result["generated_text"].strip())
