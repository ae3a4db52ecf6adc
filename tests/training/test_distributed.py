"""Two ranks, of which one has text alone in every pass, train and save what one process does."""

import functools
import json
import os
import subprocess
import sys

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import keenvl
from tests.support.tiny import FAMILIES
from tests.training.helpers import ROOT, assert_same_weights, logged_losses, losses, rows, trainer_for, write_rows
from tests.training.two_ranks import SCENARIOS, Scenario, held_out


@pytest.fixture(scope="module")
def results(tiny_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    plan = {"checkpoints": {family: str(tiny_of(family).folder) for family in FAMILIES}}
    (folder / "plan.json").write_text(json.dumps(plan))
    write_rows(folder)
    command = [sys.executable, "-m", "tests.training.two_ranks", folder]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-6000:]
    return folder


@pytest.fixture(scope="module")
def alone(tiny_of, tmp_path_factory):
    @functools.cache
    def train(family, trains):
        tiny = tiny_of(family)
        model = Scenario("", family, trains).load(tiny.folder)
        trainer = trainer_for(model, tiny.processor, tmp_path_factory.mktemp("alone"))
        return model, losses(trainer), trainer.evaluate(held_out())["eval_loss"]

    return train


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_two_ranks_equal_one(scenario, results, alone, tiny_of):
    model, curve, evaluated = alone(scenario.family, scenario.trains)
    output = results / scenario.name
    result = json.loads((output / "result.json").read_text())
    assert result["wrapper"].startswith("FSDP" if scenario.strategy == "fsdp" else "DistributedDataParallel")
    if scenario.variant == "bf16":
        assert result["losses"] == pytest.approx(curve, rel=2**-6)  # four times bfloat16's rounding error
        return
    assert result["losses"] == pytest.approx(curve, abs=1e-5)
    assert result["evaluated"] == pytest.approx(evaluated, abs=1e-5)
    if scenario.trains == "everything":
        saved = AutoModelForImageTextToText.from_pretrained(output)
    else:
        saved = PeftModel.from_pretrained(tiny_of(scenario.family).load(), output)
    assert_same_weights(saved, model)


def test_the_fsdp2_example(results, alone, ernie):
    output, first = results / "example", alone("ernie", "everything")[1][0]
    curve = logged_losses(output / "checkpoint-3")
    assert curve[0] == pytest.approx(first, abs=1e-5)
    saved = AutoModelForImageTextToText.from_pretrained(output)
    assert saved(**keenvl.Collator(ernie.processor)(rows())).loss < curve[-1] < first
    assert load_file(output / "model.safetensors").keys() == load_file(ernie.folder / "model.safetensors").keys()
    assert (output / "loss.png").is_file()
