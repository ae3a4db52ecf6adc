import html
import re
from random import Random

import pytest
from docling_core.types.doc.document import DoclingDocument, DocTagsDocument
from markdown_it import MarkdownIt
from PIL import Image

from keenvl.ocr.doctags import convert
from keenvl.ocr.output import Block

BOX = "<loc_50><loc_100><loc_250><loc_500>"
PAGE = (
    f"<doctag><page_header>{BOX}Draft</page_header><section_header_level_1>{BOX}Sales</section_header_level_1>\n"
    f"<otsl>{BOX}<ched>Region<ched>Share<nl><fcel>North<fcel><0.05<nl><fcel>South<fcel>most<nl></otsl>\n"
    f"<formula>{BOX}a<b</formula><code>{BOX}<_C++_>vector<int> v;</code>\n"
    f"<unordered_list><list_item>{BOX}One</list_item><list_item>{BOX}Two</list_item></unordered_list>\n"
    f"<picture>{BOX}<logo><caption>{BOX}Our mark</caption></picture></doctag>"
)


def markdown_of(doctags):
    markdown, _, lost = convert(doctags, lambda box: None)
    assert lost == []
    return markdown


def test_a_page():
    markdown, blocks, lost = convert(PAGE, lambda box: "figures/a.png")
    lines = [" ".join(line.split()) for line in markdown.splitlines()]
    expected = ["## Sales", "| North | <0.05 |", "| South | most |", "$$a<b$$", "vector<int> v;", "- Two", "Our mark"]
    assert [line for line in lines if line in expected] == expected
    assert ("![Image](figures/a.png)" in lines, "Draft" in lines, lost) == (True, False, [])
    kinds = [
        "page_header",
        "section_header",
        "table",
        "formula",
        "code",
        "list_item",
        "list_item",
        "picture",
        "caption",
    ]
    assert sorted(block.kind for block in blocks) == sorted(kinds)
    assert blocks[0] == Block("page_header", (0.1, 0.2, 0.5, 1.0), "Draft")
    assert {block.box for block in blocks} == {blocks[0].box}


@pytest.mark.parametrize("word", ["Sales", "North", "most", "vector", "Two"])
def test_a_page_that_is_cut_off_keeps_its_last_block(word):
    assert word in markdown_of(PAGE[: PAGE.index(word) + len(word)])


def test_no_cut_raises_or_leaves_a_box():
    assert not any("loc_" in convert(PAGE[:end], lambda box: None)[0] for end in range(0, len(PAGE), 7))


@pytest.mark.parametrize(
    ("doctags", "text"),
    [
        (
            f"<text>{BOX}Write to <ann@example.org> if x<y and y>z</text>",
            "Write to &lt;ann@example.org&gt; if x&lt;y and y&gt;z",
        ),
        (f"<text>{BOX}One</text><paragraph>{BOX}Two</paragraph>", "One\n\nTwo"),
        (
            f"<key_value_region>{BOX}<key_0>{BOX}Name<link_1></key_0><value_1>{BOX}Ann</value_1></key_value_region>",
            "Name\n\nAnn",
        ),
        ("<picture><loc_90><loc_7><loc_10><loc_7></picture>", "<!-- image -->"),
        (f"{BOX}x^2 < 4", "x^2 < 4"),
        ("<doctag></doctag>", ""),
    ],
)
def test_what_docling_core_alone_would_drop_or_refuse(doctags, text):
    assert markdown_of(doctags) == text


def test_words_that_are_still_lost_are_reported():
    assert convert(f"<text>{BOX}Pay 100 or not</text><chart><fcel>not 10<nl></chart>", str)[2] == ["not", "10"]


def block(name, text):
    return f"<{name}>{BOX}{text}</{name}>"


def test_well_formed_doctags_give_what_docling_core_gives():
    words = ["1. Sales_2024 & costs [9]", "0.05**, 2 * 3", r"So $a*b*c_1 \{d\}$ costs $5", "#", "C:\\dir", "- x"]
    doctags = "".join(block(name, text) for name in ("title", "text", "footnote") for text in words if text != "#")
    doctags += block("otsl", "".join(f"<fcel>{text}<lcel><ecel><nl>" for text in words) + block("caption", "Costs"))
    doctags += block("chart", "<bar_chart><ched>Year<nl><fcel>2020<nl>") + block("code", "<_Python_>a = b * c * d")
    doctags += f"<ordered_list>{block('list_item', 'One') * 2}</ordered_list>" + block("checkbox_selected", "Yes")
    doctags += block("picture", "<logo>" + block("caption", "Mark")) + block("formula", "a < b _ { 1 }")
    pages = DocTagsDocument.from_doctags_and_image_pairs([doctags], [Image.new("1", (500, 500))])
    assert markdown_of(doctags) == DoclingDocument.load_from_doctags(pages).export_to_markdown()


@pytest.mark.parametrize(
    ("doctags", "text"),
    [
        (block("text", "Write <table>, <title> or </form>."), "Write &lt;table&gt;, &lt;title&gt; or &lt;/form&gt;."),
        (block("code", "<_HTML_><title>Hi</title><code>x</code> y"), "```\n<title>Hi</title><code>x</code> y\n```"),
        (block("inline", "<text>Let</text><formula>x</formula><code>y</code><text>.</text>"), "Let $x$ `y`."),
        (f"<text>{BOX}One" + block("section_header_level_1", "Head") + block("text", "Two"), "One\n\n## Head\n\nTwo"),
        (f"<picture>{BOX}" + block("text", "One"), "<!-- image -->\n\nOne"),
        (block("text", "Pay") + block("list_item", "now") + "or never", "Pay\n\n- now\n\nor never"),
        ("<ordered_list>{0}<ordered_list>{0}</ordered_list>{0}".format(block("list_item", "a")), "1. a\n2. a\n3. a"),
        ("<picture><loc_0><loc_0><loc_99999><loc_99999></picture>", "<!-- image -->"),
        (block("formula", "a <img src=x> b"), "$$a < img src=x> b$$"),
        ("<doctag>See <img src=x></doctag>", "See < img src=x>"),
    ],
)  # fmt: skip
def test_no_word_is_lost_glued_or_live(doctags, text):
    assert markdown_of(doctags) == text


@pytest.mark.parametrize("name", ["otsl", "document_index"])
@pytest.mark.parametrize("row", ["<fcel>x<fcel>", "<fcel>x<nl>", "<ecel>x<rhed> <nl>", "x"])
def test_a_table_with_an_unfinished_row(name, row):
    assert markdown_of(block(name, f"<ched>A<ched>B<nl>{row}")) == "| A   | B   |\n|-----|-----|\n| x   |     |"


def test_any_order_of_tags_keeps_every_word():
    names = ["text", "otsl", "picture", "caption", "footnote", "code", "inline", "list_item", "ordered_list", "form"]
    tags = [*(f"<{name}>{BOX}" for name in names), *(f"</{name}>" for name in names)]
    tags += ["<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<ched>", "<nl>"]
    for seed in range(150):
        random = Random(seed)
        pieces = [random.choice(tags[-7:] if seed % 2 else tags) + random.choice(["", f"w{at}x"]) for at in range(12)]
        doctags = f"<otsl>{BOX}" * (seed % 2) + "".join(pieces)
        assert set(re.findall(r"w\d+x", markdown_of(doctags))) == set(re.findall(r"w\d+x", doctags)), doctags


def test_a_reader_of_the_markdown_sees_the_pages_words():
    marks = ["*", "**", "_", "`", "```", "~~", "# ", "![", "[", "](x)", "]: x", "\\", "&lt;", "<b>", "<img src=x>", "|"]
    reader = MarkdownIt().enable(["table", "strikethrough"])
    for seed in range(150):
        words = "".join(Random(seed).choices([*marks, "a", "b", "c d"], k=2 + seed % 5)).strip()
        page = reader.render(markdown_of(block("text", words) + block("otsl", f"<fcel>{words}<nl>")))
        shown = re.findall(r"<(p|th)\b[^>]*>([^<]*)</\1>", page)
        assert [html.unescape(text) for _, text in shown] == [words, words], words
