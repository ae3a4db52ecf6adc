"""Writes fb3c34b.tar.xz and fb3c34b.json with that commit's code. They are a record: never write them with other code.

    git worktree add ../fb3c34b fb3c34b
    PYTHONPATH=../fb3c34b python tests/compatibility/write_release.py

The weights take a few values only, and the archive stores what the folders share once, so it stays small.
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

import keenvl
from keenvl.cli import bundle, ocr
from tests.support.tiny import FAMILIES, picture, turn, write_tiny

COMMIT, HERE = "fb3c34b", Path(__file__).resolve().parent
MODIFIED = 1_700_000_000  # OCR progress holds modification times, and an archive keeps whole seconds

TEXT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES = {  # by family: of the decoder, and of the tower
    "ernie": (
        {"moe_num_experts": [3, 3], "moe_intermediate_size": [12, 8], "rope_scaling": {"mrope_section": [1, 1, 2]}},
        {"embed_dim": 8},
    ),
    "smolvlm": ({"head_dim": 8}, {"intermediate_size": 12}),
    "qwen3_vl": ({}, {"intermediate_size": 12, "out_hidden_size": 16}),
    "qwen3_vl_moe": ({"num_experts": 3, "moe_intermediate_size": 12}, {"intermediate_size": 12, "out_hidden_size": 16}),
    "lightonocr": ({}, {"intermediate_size": 12, "head_dim": 4}),
}
NF4, FP4 = ({"load_in_4bit": True, "bnb_4bit_quant_type": kind} for kind in ("nf4", "fp4"))
QUANTISATIONS = {
    "ernie": NF4 | {"bnb_4bit_use_double_quant": True},
    "smolvlm": NF4 | {"llm_int8_skip_modules": ["o_proj"]},
    "qwen3_vl": FP4,
    "qwen3_vl_moe": {"load_in_8bit": True},
    "lightonocr": FP4 | {"bnb_4bit_use_double_quant": True},
}
PROJECTORS = {"ernie": "resampler_model", "smolvlm": "connector", "lightonocr": "vision_projection"}


@torch.no_grad()
def randomise(weights):
    for name, weight in weights:
        is_norm = weight.ndim == 1 and not name.endswith("bias")
        fan_in = 64 if weight.ndim == 1 else weight.shape[-1]
        weight.copy_(torch.randint(-2, 3, weight.shape) * 2.0 ** -(fan_in.bit_length() // 2) + is_norm)


@torch.no_grad()
def result(model, inputs):
    """The decoder is 16 wide, so 20 logits fix its whole state."""
    logits = model.eval()(**inputs).logits[0, :, :20]
    tokens = model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
    rows = {"last": logits[-1], "mean": logits.mean(0)}
    return {name: [round(value, 6) for value in row.tolist()] for name, row in rows.items()} | {"tokens": tokens}


def write_checkpoint(family):
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_tiny(family, Path(scratch))
        values = json.loads((tiny.folder / "config.json").read_text())
        values.get("text_config", values).update(TEXT | SIZES[family][0])
        values["vision_config"].update({"hidden_size": 8} | SIZES[family][1])
        (tiny.folder / "config.json").write_text(json.dumps(values))
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(scratch))
        model.generation_config = tiny.stock.generation_config
        randomise(model.named_parameters())
        model.save_pretrained(f"{family}/checkpoint", max_shard_size="100KB")
        tiny.processor.save_pretrained(f"{family}/checkpoint")
    for font in Path(family).glob("checkpoint/*.ttf"):  # large, and the installed one serves
        font.unlink()


def write_family(family):
    def load(**options):
        return AutoModelForImageTextToText.from_pretrained(f"{family}/checkpoint", **options)

    write_checkpoint(family)
    inputs = keenvl.AutoProcessor.from_pretrained(f"{family}/checkpoint").apply_chat_template(
        [turn({"type": "image", "image": "picture.png"}, "What is the total due?")],
        add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
    )  # fmt: skip
    record = {"input_ids": inputs["input_ids"][0].tolist()}

    models = {"checkpoint": load(), "quantised": load(quantization_config=BitsAndBytesConfig(**QUANTISATIONS[family]))}
    models["quantised"].save_pretrained(f"{family}/quantised")
    for name, model in models.items():
        record[name] = result(model, inputs)
        torch.save(model.state_dict(), f"{family}/{name}.pt")
    bundle(f"{family}/checkpoint", Path(family, "checkpoint-bundle"))
    models["quantised"].save_pretrained(f"{family}/quantised-bundle", bundle_code=True)

    adapters = {
        "adapter-everywhere": keenvl.lora_config(load(), r=2, vision=True, projector=True),
        "adapter-all-linear": LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"),
        "adapter-with-projector": LoraConfig(
            r=2, lora_alpha=2, target_modules=["q_proj", "v_proj"], modules_to_save=[PROJECTORS.get(family, "merger")]
        ),
    }
    for name, config in adapters.items():
        model = get_peft_model(load(), config)
        randomise(pair for pair in model.named_parameters() if pair[1].requires_grad)
        record[name] = result(model, inputs)
        model.save_pretrained(f"{family}/{name}")
        Path(family, name, "README.md").unlink()
    return record


def take_out_code():
    """Returns the digest of the bundles' code. The tests make the code again from the history."""
    digests = set()
    for folder in Path().glob("*/*-bundle"):
        files = sorted(folder.glob("*.py"))
        digests.add(hashlib.sha256(b"".join(file.name.encode() + file.read_bytes() for file in files)).hexdigest())
        for file in files:
            file.unlink()
    (digest,) = digests
    return digest


def write_progress():
    """One document is finished, and a run is stopped after a page of the other. Returns an unbroken run's outputs."""
    Path("scans").mkdir()
    first, *others = (picture(28, 28, seed)["image"] for seed in range(3))
    first.save("scans/finished.png")
    first.save("scans/stopped.tiff", save_all=True, append_images=others)
    for file in Path().rglob("*"):
        os.utime(file, (MODIFIED, MODIFIED))

    def read(name, out, format):
        ocr([Path("scans", name)], Path(out), model="lightonocr/checkpoint", max_new_tokens=5, format=format)

    root = str(Path.cwd())
    for format in ("markdown", "jsonl"):
        read("", "unbroken", format)
        read("finished.png", "ocr", format)
        stop = mock.patch("keenvl.cli.ocr.report.Report.page", side_effect=KeyboardInterrupt)
        with stop, contextlib.suppress(KeyboardInterrupt):
            read("stopped.tiff", "ocr", format)
    outputs = {file.name: file.read_text().replace(root, "/ROOT") for file in sorted(Path("unbroken").glob("[!.]*"))}
    shutil.rmtree("unbroken")
    for file in Path("ocr/.keenvl-ocr").iterdir():
        header = json.loads(file.read_text().splitlines()[0])
        assert file.stem == hashlib.sha256(f"{header['format']}:{header['source']}".encode()).hexdigest()[:32]
    for file in filter(Path.is_file, Path("ocr").rglob("*")):
        file.write_text(file.read_text().replace(root, "/ROOT"))
    return outputs


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", MODIFIED
    return member


def main():
    checkout = Path(keenvl.__file__).parent
    assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True).startswith(COMMIT)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        picture(60, 40)["image"].quantize(4).save("picture.png")
        record = {family: write_family(family) for family in FAMILIES}
        record |= {"bundle_code": take_out_code(), "ocr": write_progress()}
        with tarfile.open(HERE / f"{COMMIT}.tar.xz", "w:xz", preset=9) as archive:
            archive.add(".", filter=anonymous)
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    (HERE / f"{COMMIT}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
