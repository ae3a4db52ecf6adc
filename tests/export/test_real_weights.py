import subprocess
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from keenvl.export import export_gguf
from keenvl.export.llama_server import serve

from .test_in_llama_cpp import TEXTS
from .tiny_models import edit_json

INVOICE = Path(__file__).parents[2] / "examples/invoice.png"


@pytest.mark.real_weights
@pytest.mark.usefixtures("llama_cpp")
def test_smolvlm_at_8_bits_reads_the_invoice(tmp_path):
    published = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    folder = tmp_path / "SmolVLM"
    folder.mkdir()
    for file in Path(published).glob("*.*"):
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_bytes(file.read_bytes())
        else:
            (folder / file.name).symlink_to(file)
    # Two tiles in place of thirteen, which would take minutes on one core.
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(size={"longest_edge": 512}))

    result = export_gguf(folder, tmp_path, type="q8_0")

    files = ["--model", result.model, "--mmproj", result.mmproj, "--image", INVOICE]
    command = ["llama-mtmd-cli", *files, "--prompt", "What is the total due?", "--temp", "0", "-n", "32", "--no-warmup"]
    assert "1,284.50" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    with serve(result.model) as server:
        assert [server.tokenize(text, add_special=True) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
