"""Print PDFs, pictures or folders of them as Markdown. Needs `pip install "keenvl[ocr]"`.

python examples/ocr.py [SOURCE...]
"""

import sys
from pathlib import Path

import keenvl

sources = sys.argv[1:] or [Path(__file__).with_name("invoice.png")]
for document in keenvl.ocr(sources, "ibm-granite/granite-docling-258M"):
    if document.error is not None:
        print(document.error, file=sys.stderr)
        continue
    print(document.markdown)
    for page in document.pages:
        if page.flags:
            print(f"Check page {page.page} of {document.source}: {', '.join(page.flags)}", file=sys.stderr)
