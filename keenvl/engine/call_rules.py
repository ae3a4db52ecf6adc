"""Lark rules for tool calls whose arguments follow a schema, in each dialect.

llguidance enforces a schema only on JSON. So the parts that a dialect writes in its own way are laid out here, and
any value with a keyword that is not known here is left to llguidance, as JSON.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from keenvl.engine.dialects import COMPACT, JSON, STRING_MARK, XML, Dialect

Schema = Mapping[str, Any]
BEFORE_ARGUMENTS = ', "arguments": '
XML_NAME, COMPACT_NAME, BARE_KEY = r"[^<>\n]+", r"[^{\n]+", r'[^\s"<,:{}\[\]](?:[^\n"<,:{}\[\]]*[^\s"<,:{}\[\]])?'
# With free white space, a model that is unsure writes nothing else. These also replace a schema's own options, which
# could let it pass unenforced.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_DEFINITIONS = "$defs", "definitions"
_NOTES = frozenset({
    "$comment", "$schema", "default", "deprecated", "description", "examples", "nullable", "title", *_DEFINITIONS,
})  # fmt: skip
_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "null": set[str](),
}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_CHARACTERS = 2**22  # each value with a reference takes a copy of the definitions


def json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, **_LAYOUT}, allow_nan=False)


def unenforceable(cause: str) -> ValueError:
    return ValueError(f"The schema cannot be enforced: {cause:.300}")


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must meet one, with references, unions and enums opened, and without their notes."""
    found, waiting, seen = list[Schema](), [schema], set()
    while waiting:
        if id(given := waiting.pop()) in seen:
            continue
        seen.add(id(given))
        if not isinstance(given, dict):
            found.append({} if given is True else {"allOf": [given]})
            continue
        match own := {key: value for key, value in given.items() if key not in _NOTES}:
            case {"$ref": str(path), **rest} if not rest and (target := _definition(path, root)) is not None:
                waiting.append(target)
            case {"anyOf": [*choices], **rest} if choices and not rest:
                waiting += reversed(choices)
            case {"enum": [*values]} | {"const": values} if own.keys() - {"type"} in ({"enum"}, {"const"}):
                values = values if "enum" in own else [values]
                found += [{"const": it} for it in values if _has_type(it, own.get("type"))] or [{"allOf": [own]}]
            case {"type": [*types]} if types:
                found += [own | {"type": it} for it in types]
            case _:
                found.append(own)
    return found


def _definition(path: str, root: Schema) -> Any:
    place = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", path)
    return root[place[1]].get(place[2]) if place and isinstance(root.get(place[1]), dict) else None


def _has_type(value: Any, declared: Any) -> bool:
    types = declared if isinstance(declared, list) else [declared]
    return declared is None or type_of(value) in types or (type(value) is int and "number" in types)


def _is_plain(branch: Schema, kind: str) -> bool:
    """Whether it is of this type, with only the keywords that are laid out here, each well formed."""
    properties, required = branch.get("properties", {}), branch.get("required", [])
    least, most = (branch.get(f"{end}Length", branch.get(f"{end}Items")) for end in ("min", "max"))
    return (
        branch.get("type") == kind
        and branch.keys() - {"type"} <= _KEYWORDS[kind]
        and all(bound is None or (type(bound) is int and 0 <= bound < 2**31) for bound in (least, most))
        and (most is None or (least or 0) <= most)
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def is_text(choices: list[Schema]) -> bool:
    """Whether an enforced XML call has such a value without quotes. Beside other types, it could be read as one."""
    return bool(choices) and all(
        it.get("type") == "null" or _is_plain(it, "string") or (it.keys() == {"const"} and _is_word(it["const"]))
        for it in choices
    )


def _is_word(value: Any) -> bool:
    return value is None or (isinstance(value, str) and "</" not in value)


def _others(branch: Schema) -> Any:
    """The schema of the properties that it does not name. Where it names some, a model is kept to those."""
    return branch.get("additionalProperties", "properties" not in branch)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text(branch: Schema, *ends: str) -> str:
    """A terminal for a string that holds none of `ends`."""
    banned = "|".join(re.escape(end).replace("/", r"\/") for end in ends)
    return f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/ & ~/(?s:.*)({banned})(?s:.*)/"


class CallRules:
    def __init__(self, dialect: Dialect, tag: Callable[[str], str]) -> None:
        """`tag` gives the Lark for a text that may be a token of its own."""
        self.rules: list[str] = []
        self._dialect, self._tag, self._size = dialect, tag, 0
        self._root: Schema = {}
        self._values: dict[int, str] = {}  # the rule for each schema in the root, which may refer to itself

    def calls(self, tools: Mapping[str, Schema], are_many: bool) -> str:
        dialect, gap, bodies = self._dialect, _literal(self._dialect.line_break), []
        for name, self._root in tools.items():
            self._values = {}
            try:
                bodies.append({JSON: self._json_call, XML: self._xml_call, COMPACT: self._compact_call}[dialect](name))
            except RecursionError:
                raise unenforceable("its references go too deep") from None
        call = self._rule(
            f"{self._tag(dialect.call_start)} {gap} ({' | '.join(bodies)}) {gap} {self._tag(dialect.call_end)}"
        )
        return f"{call} ({gap} {call})*" if are_many else call

    def _rule(self, body: str, kind: str = "rule") -> str:
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise unenforceable("it is too large")
        self.rules.append(f"{(name := f'{kind}_{len(self.rules)}')}: {body}")
        return name

    def _json(self, schema: Any) -> str:
        """For a part of the root."""
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if '"$ref": "' in json.dumps(schema):
            schema = {key: self._root[key] for key in _DEFINITIONS if key in self._root} | schema
            if other := re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)[^"]*"', json.dumps(schema)):
                raise unenforceable(f"in this model's calls a reference must be to one of $defs, unlike {other[0]}")
        return self._rule(json_rule(schema))

    def _named(self, name: str, pattern: str) -> str:
        if not re.fullmatch(pattern, name):
            raise unenforceable(f"this model's calls cannot hold the name {name!r}")
        return name

    def _json_call(self, name: str) -> str:
        opening = _literal(f'{{"name": {_literal(name)}{BEFORE_ARGUMENTS}')
        return f'{opening} {self._rule(json_rule(self._root))} "}}"'

    # XML

    def _xml_call(self, name: str) -> str:
        whole, *more = branches(self._root, self._root)
        if more or not _is_plain(whole, "object"):
            raise unenforceable(
                f"this model writes each parameter apart, so those of {name} can have only `properties`, "
                "`additionalProperties` and `required` names from among the properties"
            )
        parts, properties = [_literal(f"<function={self._named(name, XML_NAME)}>\n")], whole.get("properties", {})
        for key, schema in properties.items():
            opening = _literal(f"<parameter={self._named(key, XML_NAME)}>\n")
            parts.append(f"({opening} {self._xml_value(schema)}){'' if key in whole.get('required', []) else '?'}")
        if (others := _others(whole)) is not False:
            key = f"/{XML_NAME}/" + "".join(f" & ~{_literal(key)}" for key in properties)
            opening = self._rule(rf'"<parameter=" ({key}) ">\n"', "TEXT")
            parts.append(f"({opening} {self._xml_value(others)})*")
        return " ".join([*parts, '"</function>"'])

    def _xml_value(self, schema: Any) -> str:
        end, texts = "\n</parameter>\n", []
        if not is_text(choices := branches(schema, self._root)):
            return f"{self._json(schema)} {_literal(end)}"
        for it in choices:  # each with its end, since the lexer looks only one byte ahead
            if it.get("type") == "string":
                texts.append(f"({_text(it, '</parameter>', XML.call_end)}) {_literal(end)}")
            else:
                texts.append(_literal(("null" if it.get("const") is None else it["const"]) + end))
        return self._rule(" | ".join(texts), "TEXT")

    # Compact

    def _compact_call(self, name: str) -> str:
        return f"{_literal('call:' + self._named(name, COMPACT_NAME))} {self._value(self._root)}"

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._values:
            place, name = len(self.rules), self._values.setdefault(id(schema), self._rule(""))
            bodies = [self._branch(it) for it in branches(schema, self._root)] or [self._json(schema)]
            self.rules[place] = f"{name}: {self._rule(' | '.join(bodies))}"
        return self._values[id(schema)]

    def _branch(self, branch: Schema) -> str:
        mark, ends = self._tag(STRING_MARK), (STRING_MARK, COMPACT.call_end)
        text = branch.get("const") if len(branch) == 1 else None
        if isinstance(text, str) and not any(end in text for end in ends):
            return f"{mark} {_literal(text)} {mark}"
        if _is_plain(branch, "string"):
            return f"{mark} {self._rule(_text(branch, *ends), 'TEXT')} {mark}"
        if _is_plain(branch, "array") and (most := branch.get("maxItems")) != 0:
            item, least = self._value(branch.get("items", True)), branch.get("minItems", 0)
            more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        if _is_plain(branch, "object") and _others(branch) is False:
            return f'"{{" {self._members(branch)} "}}"'
        return self._json(branch)

    def _members(self, branch: Schema) -> str:
        """Sorted, as the template has them."""
        properties = branch.get("properties", {})
        first = later = '""'  # the members from here on, with none written so far, and with some
        for key in sorted(properties, key=str.lower, reverse=True):
            label = key if re.fullmatch(BARE_KEY, key) else _literal(key)
            member = f"{_literal(label + ':')} {self._value(properties[key])}"
            if key in branch.get("required", []):
                first, later = self._rule(f"{member} {later}"), self._rule(f'"," {member} {later}')
            else:
                first, later = self._rule(f"{member} {later} | {first}"), self._rule(f'("," {member})? {later}')
        return first
