import json

import jsonschema
import pytest

from tests.engine.test_steering import SCHEMAS


@pytest.fixture
def ask(keenvl_command, tiny_of, tmp_path):
    def run(text, *options, family="smolvlm"):
        (file := tmp_path / "schema.json").write_text(text)
        return keenvl_command("ask", "describe", "--model", tiny_of(family).folder, "--schema", file, *options)

    return run


def test_only_the_json_is_printed(ask):
    code, out, _ = ask(json.dumps(SCHEMAS[0]))
    assert code == 0
    jsonschema.validate(json.loads(out), SCHEMAS[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "not valid JSON"), ("[]", "an object"), ('{"uniqueItems": true}', "uniqueItems"), ("{}", "not finished")],
)
def test_a_failure_prints_no_json(ask, text, cause):
    code, out, err = ask(text, "--max-new-tokens", 2, family="ernie")
    assert (code, out) == (1, "")
    assert cause in err
