import io
import json

import pypdfium2
import torch
from hypothesis import HealthCheck, settings

seeded = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def image(source, **options):
    return {"type": "image", "image": source, **options}


def video(source, **options):
    return {"type": "video", "video": source, **options}


def user(*items):
    """A conversation of one message."""
    content = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    return [{"role": "user", "content": content}]


def process(processor, conversation, **options):
    options = {"add_generation_prompt": True, "return_tensors": "pt"} | options
    return processor.apply_chat_template(conversation, tokenize=True, return_dict=True, **options)


def render(processor, conversation, **options):
    return processor.apply_chat_template(conversation, add_generation_prompt=True, **options)


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def blank_pdf(pages, width=595, height=842, rotation=0):
    document = pypdfium2.PdfDocument.new()
    for _ in range(pages):
        document.new_page(width, height).set_rotation(rotation)
    document.save(file := io.BytesIO())
    return file.getvalue()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
