"""Read an invoice into a pydantic model. The answer cannot break the schema. Needs `pip install "keenvl[schema]"`."""

from pathlib import Path

from pydantic import BaseModel
from transformers import AutoModelForImageTextToText

import keenvl


class Invoice(BaseModel):
    total_due: float


name = "HuggingFaceTB/SmolVLM-256M-Instruct"
processor = keenvl.AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, device_map="auto")

picture = {"type": "image", "path": Path(__file__).with_name("invoice.png")}
messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What is the total due? Answer in JSON."}]}]
inputs = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)

with keenvl.Engine(model, processor) as engine:
    answer = engine.submit(inputs, schema=Invoice, max_new_tokens=64)
    print(repr(Invoice.model_validate_json(answer.result().text)))
