import pytest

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
    assert convert(f"<text>{BOX}Kept</text><smiles>CCO</smiles>", lambda box: None)[2] == ["CCO"]
