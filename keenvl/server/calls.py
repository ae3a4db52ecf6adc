"""Reads the calls that are not written in JSON. Each reader gives a name, and the arguments as JSON.

transformers' readers are not used: they take only identifiers as keys, and miss a type that a schema gives by an enum
or a reference. Numbers are kept as written, since one may not survive being a float.
"""

import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from keenvl.engine.call_rules import BARE_KEY, COMPACT_NAME, XML_NAME, Schema, branches, is_text, type_of
from keenvl.engine.dialects import STRING_MARK

_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
_FUNCTION = re.compile(rf"\s*<function=({XML_NAME})>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(rf"<parameter=({XML_NAME})>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_CALL = re.compile(rf"\s*call:({COMPACT_NAME})(\{{.*\}})\s*", re.DOTALL)
_PIECE = re.compile(
    rf'{re.escape(STRING_MARK)}(?P<text>.*?){re.escape(STRING_MARK)}|"(?:\\.|[^"\\])*"'
    rf"|(?<=[{{,])\s*(?P<key>{BARE_KEY})(?=\s*:)|\b(?:{'|'.join(_PYTHONS)})\b",
    re.DOTALL,
)


def _found(match: re.Match[str] | None) -> re.Match[str]:
    if match is None:
        raise ValueError("The call is malformed.")
    return match


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}.")


def parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=_refuse)


def read_compact(body: str) -> tuple[str, str]:
    def as_json(piece: re.Match[str]) -> str:
        return _quoted(piece[piece.lastgroup]) if piece.lastgroup else _PYTHONS.get(piece[0], piece[0])

    name, arguments = _found(_CALL.fullmatch(body)).groups()
    return name, _PIECE.sub(as_json, arguments)


def read_xml(body: str, tools: Mapping[str, Schema], is_enforced: bool) -> tuple[str, str]:
    name, parameters = _found(_FUNCTION.fullmatch(body)).groups()
    root, parameters, members, position = tools.get(name, {}), parameters.strip(), {}, 0
    objects = _reached([root], root)
    named = [it["properties"] for it in objects if isinstance(it.get("properties"), dict)]
    while position < len(parameters):
        parameter = _found(_PARAMETER.match(parameters, position))
        (key, text), position = parameter.groups(), parameter.end()
        schemas = [it[key] for it in named if key in it] or [it.get("additionalProperties") for it in objects]
        is_json = is_enforced and not is_text(branches(schemas[0], root))
        members[key] = text if is_json else _value(text, _reached(schemas, root))
    return name, "{" + ", ".join(f"{_quoted(key)}: {value}" for key, value in members.items()) + "}"


def _reached(schemas: list[Any], root: Schema) -> list[Schema]:
    """These, and then every schema that they refer to or are combined from."""
    found, waiting = dict[int, Schema](), deque(schemas)
    while waiting:
        if isinstance(schema := waiting.popleft(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(_pointed_to(schema.get("$ref"), root))
            waiting.extend(it for key in ("allOf", "anyOf", "oneOf") for it in _listed(schema.get(key)))
    return list(found.values())


def _pointed_to(path: Any, root: Schema) -> Any:
    if not isinstance(path, str) or not path.startswith("#"):
        return None
    target: Any = root
    for step in unquote(path).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _value(text: str, schemas: list[Schema]) -> str:
    """Only its schema tells the string 3 from the number."""
    written = _PYTHONS.get(text.strip(), text.strip())
    try:
        kind = type_of(parse_json(written))
    except ValueError:
        return _quoted(text)
    values = [value for it in schemas for value in ([it["const"]] if "const" in it else _listed(it.get("enum")))]
    types = [*map(type_of, values), *(name for it in schemas for name in _listed(it.get("type")))]
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    is_string = kind == "string" or text in values or ("string" in types and not is_allowed)
    return _quoted(text) if is_string else written
