"""Keeps a page's words from being read as Markdown or HTML. Words that would show as they are stay untouched."""

import html
import re

from markdown_it import MarkdownIt

_MARKDOWN = MarkdownIt().enable("strikethrough")
_MATH = re.compile(r"(\$(?=[^\s$])[^$]*(?<=\S)\$(?!\d)|\\\(.*?\\\))")
_INLINE_MARK = re.compile(r"[`*_~]|\](?=\()|\\(?=[!-/:-@[-`{-~\n]|$)")
# A heading, a fence, a rule or a link's definition. A list's marker is left: it shows as it did on the page.
_BLOCK_MARK = re.compile(
    r"^([ \t]*(?:(?:[-+*]|\d+[.)])[ \t]+)*)(?=#{1,6}(?:\s|$)|```|~~~|[-*=][-*= \t]+$|\[(?:\\.|[^]\\])*\]:)",
    re.MULTILINE,
)


def formula(latex: str) -> str:
    """Where math is not typeset, a tag or a link in it would be live. A space breaks them, and LaTeX ignores it."""
    return re.sub(r"(?ms)<(?=[A-Za-z/!?].*>)|^ *<(?=[A-Za-z/!?])|\](?=\()", r"\g<0> ", latex)


def _is_markup(text: str) -> bool:
    return html.unescape(shown := _MARKDOWN.renderInline(text)) != text or "<" in shown


def _inline(text: str, is_cell: bool) -> str:
    """docling-core escapes HTML and underscores itself, except in cells."""
    pieces = _MATH.split(text)
    pieces[1::2] = map(formula, pieces[1::2])
    words = "$".join(pieces[::2])
    if _is_markup(words) if is_cell else _BLOCK_MARK.search(text) or _is_markup(re.sub("[<&_]", ";", words)):
        marked = (_INLINE_MARK.sub(r"\\\g<0>", piece) for piece in pieces[::2])
        pieces[::2] = (html.escape(piece, quote=False) if is_cell else piece for piece in marked)
    return "".join(pieces)


def cell(text: str) -> str:
    return _inline(text, is_cell=True)


def paragraph(text: str) -> str:
    return _BLOCK_MARK.sub(r"\1\\", _inline(text, is_cell=False))


def fenced(text: str) -> str:
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}\n{text}\n{fence}"
