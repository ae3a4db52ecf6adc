"""What an answer must look like, compiled by llguidance for one tokenizer."""

import functools
import json
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from keenvl.engine.call_rules import CallRules, json_rule, unenforceable
from keenvl.engine.dialects import JSON, Dialect

_KEPT_GRAMMARS = 32
# The compiler recurses along a schema's references, and a chain of 1,400 overflows the usual stack, which ends the
# process. It refuses a schema as too large long before it fills this one.
_STACK_BYTES = 2**28
_resizing_stack = threading.Lock()


def llguidance(module: str = "") -> Any:
    try:
        return import_module(f"llguidance{module}")
    except ImportError:
        raise ImportError('A schema needs `pip install "keenvl[schema]"`.') from None


@dataclass(frozen=True)
class Form:
    """An answer is JSON under `schema`, or calls of `tools`, or with both given, either."""

    schema: Mapping[str, Any] | None = None
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the schema of each one's arguments
    many_calls: bool = True

    @staticmethod
    def of(schema: Any) -> "Form":
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
            for model in (schema, *schema.get("$defs", {}).values()):
                if "properties" in model:  # other keys would be dropped, and a model may put its answer in one
                    model.setdefault("additionalProperties", False)
        if not isinstance(schema, Form | Mapping):
            raise TypeError(f"schema must be a JSON Schema, as a dict, or a pydantic model class, not {schema!r:.60}.")
        return schema if isinstance(schema, Form) else Form(schema)


class Vocabulary:
    """A tokenizer as llguidance sees it. Making one takes about a second."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._backend, self.size = tokenizer.backend_tokenizer, size
        self._tokens = llguidance(".hf").from_tokenizer(tokenizer, n_vocab=max(size, len(tokenizer)))
        self.mask_bytes = 4 * -(-self._tokens.vocab_size // 32)
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(functools.partial(_compile, self._tokens))

    def bytes_of(self, token: int) -> bytes:
        """Empty for a row of the model's head that the tokenizer lacks."""
        return b"" if self._backend.id_to_token(token) is None else self._tokens.decode_bytes([token])

    def spell(self, text: bytes) -> list[int]:
        return self._tokens.tokenize_bytes(text)

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def matcher(self, form: Form, dialect: Dialect = JSON) -> Any:
        """A new `LLMatcher`, at the answer's start."""
        return self._compiled(self._lark(form, dialect)).deep_copy()

    def _lark(self, form: Form, dialect: Dialect) -> str:
        rules, answers = [r"GAP: /[ \n]{1,2}/"], []
        if form.schema is not None:
            answers.append("value")
            rules.append(f"value: {json_rule(form.schema)}")
        if form.tools:
            calls = CallRules(dialect, self._tag)
            answers.append(calls.calls(form.tools, form.many_calls))
            rules += calls.rules
        return "\n".join([f"start: GAP? ({' | '.join(answers)})", *rules])

    def _tag(self, text: str) -> str:
        """llguidance never matches an added token by its spelling."""
        token = self.id_of(text)
        return f"<[{token}]>" if token is not None and self._tokens.is_special_token(token) else json.dumps(text)


def _compile(tokens: Any, lark: str) -> Any:
    with ThreadPoolExecutor(1, "keenvl-grammar") as thread:
        with _resizing_stack:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(_new_matcher, tokens, lark)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _new_matcher(tokens: Any, lark: str) -> Any:
    library = llguidance()
    matcher = library.LLMatcher(tokens, lark, log_level=0, limits=library.LLParserLimits(verbose_errors=False))
    probe = matcher.deep_copy()  # past the gap, a mask finds a schema that no text can begin
    probe.consume_tokens(tokens.tokenize_bytes(b"\n\n"))
    probe.compute_bitmask()
    if problem := probe.get_error() or "\n".join(matcher.get_grammar_warnings()):
        cause = problem.splitlines()[0].rpartition("failed to compile JSON schema: ")[2].partition(" Enable '")[0]
        raise unenforceable(cause)
    return matcher


_vocabularies: weakref.WeakKeyDictionary[Any, tuple[object, Vocabulary]] = weakref.WeakKeyDictionary()
_making = threading.Lock()


def vocabulary_of(tokenizer: Any, size: int) -> Vocabulary:
    """Kept for as long as the tokenizer is, since each `generate_batch` makes an engine of its own."""
    state = size, len(tokenizer), tokenizer.eos_token_id
    with _making:
        if _vocabularies.get(tokenizer, (None,))[0] != state:
            _vocabularies[tokenizer] = state, Vocabulary(tokenizer, size)
        return _vocabularies[tokenizer][1]
