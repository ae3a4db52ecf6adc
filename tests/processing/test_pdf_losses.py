"""What PDFium would leave out of a page is drawn, or else reported with its remedy."""

import io
import warnings
import zlib
from base64 import a85encode

import numpy as np
import pypdfium2
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from keenvl.processing import load_image, load_pages
from keenvl.processing.media.limits import UndrawnWarning
from keenvl.processing.media.pdf import appearances, structure, typefaces
from tests.processing.test_pictures import blank_pdf
from tests.support.media import difference, encode, noise

pytestmark = pytest.mark.filterwarnings("error::keenvl.processing.media.limits.UndrawnWarning")

HELVETICA = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"
CHINESE = "发票金额"
TWO_CODES = b"BT /F 40 Tf 20 30 Td <00010002> Tj ET "
FOUR_CODES = b"BT /F 40 Tf 20 30 Td <0001000200030004> Tj ET "
HEADER = b" 0.5 g BT /H 8 Tf 2 90 Td (Page 1) Tj ET"
WHOLE_PAGE = b"q 300 0 0 100 0 0 cm /I Do Q"


def stream(data, entries=b""):
    return b"<<%s/Length %d>>stream\n%s\nendstream" % (entries, len(data), data)


def picture(data, entries, size=(300, 100)):
    return stream(data, b"/Subtype/Image/Width %d/Height %d/BitsPerComponent 8/ColorSpace/DeviceGray" % size + entries)


def document(drawing=b"", font=HELVETICA, *, page=b"", catalog=b"", extra=()):
    """One page of 300 by 100 points. `extra` is numbered from 6, and /I is the last of it."""
    resources = b"/Resources<</Font<</F 5 0 R/H %s>>/XObject<</I %d 0 R>>>>" % (HELVETICA, 5 + len(extra))
    entries = b"/MediaBox[0 0 300 100]/Contents 4 0 R" + resources + page
    return blank_pdf(entries, catalog=catalog, extra=[stream(drawing), font, *extra])


def cid_font(name=b"SimSun", encoding=b"Identity-H", ordering=b"Identity", entries=b"/ToUnicode 6 0 R"):
    return (
        b"<</Type/Font/Subtype/Type0/BaseFont/%s/Encoding/%s%s/DescendantFonts[<</Type/Font/Subtype/CIDFontType2"
        b"/BaseFont/%s/CIDSystemInfo<</Registry(Adobe)/Ordering(%s)/Supplement 0>>"
        b"/FontDescriptor<</Type/FontDescriptor/Flags 6>>>>]>>" % (name, encoding, entries, name, ordering)
    )


def to_unicode(letters):
    pairs = b"".join(b"<%04X> <%04X>\n" % (code, ord(letter)) for code, letter in enumerate(letters, 1))
    return stream(b"begincmap\n%d beginbfchar\n%sendbfchar\nendcmap" % (len(letters), pairs))


def annotated(*annotations, **options):
    return document(page=b"/Annots[%s]" % b"".join(b"<</Type/Annot%s>>" % item for item in annotations), **options)


def text_string(text):
    return b"<FEFF%s>" % text.encode("utf-16-be").hex().encode()


def read(data):
    return next(load_pages(data, dpi=72))


def ink(page):
    return np.asarray(page.convert("L")) < 128


def reported(data, match):
    with pytest.warns(UndrawnWarning, match=rf"^Page 1 of .* is not drawn in full\. .*{match}") as said:
        page = read(data)
    (sentence,) = page.info["undrawn"]
    assert sentence in str(said[0].message)
    return page


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Hides the machine's fonts, and installs ones whose letters are squares of 0.8 em."""
    monkeypatch.setattr(typefaces, "font_folders", lambda: [tmp_path])

    def install(letters, name="squares.ttf"):
        glyphs = {".notdef": TTGlyphPen(None).glyph()}
        for letter in letters:
            pen = TTGlyphPen(None)
            pen.moveTo((0, 0))
            for corner in (0, 800), (800, 800), (800, 0):
                pen.lineTo(corner)
            pen.closePath()
            glyphs[f"u{ord(letter):04X}"] = pen.glyph()
        builder = FontBuilder(1000)
        builder.setupGlyphOrder(list(glyphs))
        builder.setupCharacterMap({ord(letter): f"u{ord(letter):04X}" for letter in letters})
        builder.setupGlyf(glyphs)
        builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
        builder.setupHorizontalHeader(ascent=900, descent=-100)
        builder.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
        builder.save(tmp_path / name)
        return (tmp_path / name).read_bytes()

    return install


def squares(page):
    return round(ink(page).sum() / 32**2, 1)


@pytest.mark.parametrize("name", [b"SimSun", b"SimSun,Bold", b"ABCDEF+MicrosoftYaHei-Bold", b"#CB#CE#CC#E5"])
def test_chinese_in_a_font_that_is_not_embedded(name, install, tmp_path):
    data = document(FOUR_CODES, cid_font(name), extra=[to_unicode(CHINESE)])
    reported(data, "发票金额.*(SimSun|YaHei|宋体).*not embedded.*fonts-noto-cjk")
    (tmp_path / "damaged.ttf").write_bytes(bytes(10_000))
    (tmp_path / "removed.ttf").symlink_to(tmp_path / "nothing")
    install(CHINESE[:3], "most.ttf")
    assert 3 <= squares(reported(data, "'额' are left out")) < 4
    install(CHINESE)
    assert 4 <= squares(read(data)) < 5


def test_latin_that_the_substitute_lacks_is_still_drawn(install):
    install(CHINESE)
    assert 3.1 < squares(read(document(FOUR_CODES, cid_font(), extra=[to_unicode("发票金B")]))) < 4


def test_a_declared_character_set_is_drawn_or_reported(install):
    font = cid_font(b"STSong-Light", b"UniGB-UCS2-H", b"GB1", b"")
    data = document(b"BT /F 40 Tf 20 30 Td <53D1796891D1989D> Tj ET", font)
    with warnings.catch_warnings(action="ignore"):  # PDFium finds a font for this one itself, if the system has any.
        page = read(data)
    assert ink(page).any() != ("undrawn" in page.info)
    install(CHINESE)
    assert ink(read(data)).any()


def test_cyrillic_in_a_simple_font_needs_nothing_installed():
    font = b"<</Type/Font/Subtype/TrueType/BaseFont/ArialMT/Encoding<</Differences[1/afii10024/afii10037]>>"
    font += b"/FirstChar 1/LastChar 2/Widths[900 900]>>"
    assert ink(read(document(b"BT /F 40 Tf 20 30 Td <0102> Tj ET", font))).sum() > 300


def test_each_page_is_judged_by_its_own_letters(install):
    install(CHINESE[:2])
    page = b"/MediaBox[0 0 300 100]/Contents %d 0 R/Resources<</Font<</F 25 0 R>>>>"
    extra = [stream(TWO_CODES), stream(FOUR_CODES), cid_font(entries=b"/ToUnicode 26 0 R"), to_unicode(CHINESE)]
    with pytest.warns(UndrawnWarning, match="'金额' are left out") as said:
        pages = list(load_pages(blank_pdf(*[page % 23, page % 24] * 10, extra=extra), dpi=72))
    assert len(said) == 10
    assert [(squares(page), "undrawn" in page.info) for page in pages] == [(2, False), (2, True)] * 10


def test_a_page_is_drawn_alike_whichever_were_read_before(install):
    texts = "한국어말", CHINESE, "AAAA", CHINESE
    install(texts[0] + "A", "korean.ttf")
    install(CHINESE, "chinese.ttf")
    alone, merged = [document(FOUR_CODES, cid_font(), extra=[to_unicode(text)]) for text in texts], io.BytesIO()
    with pypdfium2.PdfDocument.new() as book:
        for data in alone:
            book.import_pages(pypdfium2.PdfDocument(data))
        book.save(merged)
    pages = list(load_pages(merged.getvalue(), dpi=72))
    assert [squares(page) == 4 for page in pages] == [True, True, False, True]
    assert [page.tobytes() for page in pages] == [read(data).tobytes() for data in alone]


def test_a_substitute_stays_with_its_document(install):
    latin = document(b"BT /F 40 Tf 20 30 Td (AAA) Tj ET", b"<</Type/Font/Subtype/TrueType/BaseFont/SimSun>>")
    before = read(latin)
    install(CHINESE + "A")
    assert squares(read(document(FOUR_CODES, cid_font(), extra=[to_unicode(CHINESE)]))) == 4
    assert difference(read(latin), before) == 0


def test_text_in_a_nested_form_is_checked():
    form = stream(TWO_CODES, b"/Subtype/Form/BBox[0 0 300 100]/Resources<</Font<</F 5 0 R>>>>")
    reported(document(b"/I Do", cid_font(), extra=[to_unicode(CHINESE), form]), "发票")


def test_glyph_numbers_without_their_font():
    reported(document(FOUR_CODES, cid_font(entries=b"")), "SimSun.*does not say which characters.*that very font")
    assert "undrawn" not in read(document(FOUR_CODES, cid_font(b"Wingdings", entries=b""))).info


def test_text_that_nobody_sees_raises_no_alarm():
    letters, scan = to_unicode(CHINESE), picture(b"\xc0", b"", (1, 1))
    assert "undrawn" not in read(document(b"3 Tr " + TWO_CODES, cid_font(), extra=[letters])).info
    assert "undrawn" not in read(document(TWO_CODES + WHOLE_PAGE, cid_font(), extra=[letters, scan])).info
    reported(document(WHOLE_PAGE + b" " + TWO_CODES, cid_font(), extra=[letters, scan]), "发票")
    watermark = [picture(b"\x20", b"", (1, 1)), picture(b"\xc0", b"/SMask 7 0 R", (1, 1))]
    reported(document(TWO_CODES + WHOLE_PAGE, cid_font(), extra=[letters, *watermark]), "发票")


def test_embedded_and_standard_fonts_raise_no_alarm(install, tmp_path):
    font = cid_font().replace(b"/Flags 6>>", b"/Flags 6/FontFile2 7 0 R>>/CIDToGIDMap/Identity")
    data = document(FOUR_CODES, font, extra=[to_unicode(CHINESE), stream(install(CHINESE))])
    (tmp_path / "squares.ttf").unlink()
    assert squares(read(data)) == 4
    accents = HELVETICA.replace(b">>", b"/Encoding/WinAnsiEncoding>>")
    assert ink(read(document(b"BT /F 40 Tf 20 30 Td (\xe9\xdf\xd8\x9c\xb5\xbd\xa0) Tj ET", accents))).any()
    drawn = b"<</Type/Font/Subtype/Type3/FontMatrix[.001 0 0 .001 0 0]/FontBBox[0 0 800 800]/FirstChar 1/LastChar 1"
    drawn += b"/Widths[1000]/Encoding<</Differences[1/uni53D1]>>/CharProcs<</uni53D1 7 0 R>>/ToUnicode 6 0 R>>"
    glyph = stream(b"1000 0 d0 0 0 800 800 re f")
    assert squares(read(document(b"BT /F 40 Tf 20 30 Td <01> Tj ET", drawn, extra=[to_unicode("发"), glyph]))) == 1


@pytest.mark.parametrize(
    ("needs_rendering", "words", "stands_in"),
    [(b"true", b"Use another viewer.", True), (b"false", b"Please wait...", True), (b"false", b"Tax return", False)],
)
def test_an_xfa_forms_stand_in(needs_rendering, words, stands_in):
    catalog = b"/NeedsRendering %s/AcroForm<</Fields[]/XFA 6 0 R>>" % needs_rendering
    data = document(b"BT /F 14 Tf 20 40 Td (%s) Tj ET" % words, catalog=catalog, extra=[stream(b"<xdp/>")])
    page = reported(data, "XFA form.*print it") if stands_in else read(data)
    assert ("undrawn" in page.info) == stands_in


@pytest.mark.parametrize(
    ("shape", "inked", "clear"),
    [
        (b"/Subtype/Line/L[20 50 280 50]", (150, 50), (150, 20)),
        (b"/Subtype/PolyLine/Vertices[20 20 20 50 280 50]", (150, 50), (150, 65)),
        (b"/Subtype/Polygon/Vertices[20 20 20 50 280 50]", (150, 65), (60, 60)),
    ],
)
def test_a_shape_without_an_appearance(shape, inked, clear):
    shape += b"/Rect[20 50 280 50]/C[1 0 0]/Border[0 0 4]"
    page = read(annotated(shape))
    assert (page.getpixel(inked), page.getpixel(clear)) == ((255, 0, 0), (255, 255, 255))
    assert read(annotated(shape + b"/CA 0.5")).getpixel(inked)[1] in (127, 128)
    assert not ink(read(annotated(shape + b"/F 2"))).any()


@pytest.mark.parametrize(
    "words",
    [
        b"/Subtype/FreeText/Contents(Total due:\\r\\t81.50\\001)/DA(/Helv 20 Tf)",
        b"/Subtype/FreeText/RC(<body><p>Total &amp; tax</p></body>)",
        b"/Subtype/FreeText/Contents(%s)/DA(/Helv 40 Tf)" % (b"many words " * 9),
        b"/Subtype/Stamp/Name/NotApproved",
        b"/Subtype/Widget/FT/Tx/V(A field outside any form)",
    ],
)
def test_words_without_an_appearance_are_drawn_in_their_box(words):
    page = np.asarray(read(annotated(words + b"/Rect[250 80 50 20]")).convert("L")) < 200
    assert page.sum() == page[20:80, 50:250].sum() > 80


@pytest.mark.parametrize(("degrees", "corner"), [(0, (0, 0)), (90, (1, 0)), (180, (1, 1)), (270, (0, 1))])
def test_a_text_box_in_chinese(degrees, corner, install):
    box = b"/Subtype/FreeText/Rect[0 0 300 100]/DA(/Helv 40 Tf)/Rotate %d/Contents%s" % (degrees, text_string("发"))
    reported(annotated(box), "'发' are left out of an annotation.*fonts-noto-cjk")
    install(CHINESE)
    page = read(annotated(box))
    assert 0.9 <= squares(page) <= 1.1
    assert tuple(np.argwhere(ink(page)).mean(0) // (50, 150)) == corner


def test_a_field_whose_appearance_lacks_its_font(install):
    look = stream(TWO_CODES, b"/Subtype/Form/BBox[0 0 300 100]/Resources<</Font<</F 5 0 R>>>>")
    field = b"<</Subtype/Widget/FT/Tx/T(a)/V%s/Rect[0 0 300 100]/AP<</N 7 0 R>>>>" % text_string("发票")
    extra = [to_unicode(CHINESE), look, field]
    data = document(font=cid_font(), page=b"/Annots[8 0 R]", catalog=b"/AcroForm<</Fields[8 0 R]>>", extra=extra)
    reported(data, "发票.*SimSun")
    install(CHINESE)
    assert squares(read(data)) == 2


@pytest.mark.parametrize("catalog", [b"", b"/AcroForm<</Fields[]>>"])
def test_a_field_that_has_lost_its_form(catalog):
    look = stream(b"0 0 32 32 re f", b"/Subtype/Form/BBox[0 0 300 100]")
    field = b"/Subtype/Widget/Rect[0 0 300 100]/AP<</N 6 0 R>>"
    assert squares(read(annotated(field, catalog=catalog, extra=[look]))) == 1


def field(own, parent=b"", catalog=b""):
    widget = b"<</Type/Annot/Subtype/Widget/Parent 7 0 R/Rect[0 0 300 100]/DA(/Helv 40 Tf 0 g)%s>>" % own
    empty = stream(b"/Tx BMC EMC", b"/Subtype/Form/BBox[0 0 300 100]")
    extra = [widget, b"<</T(a)/Kids[6 0 R]%s>>" % parent, empty]
    return document(page=b"/Annots[6 0 R]", catalog=catalog, extra=extra)


@pytest.mark.parametrize(
    ("own", "parent", "words"),
    [
        (b"", b"/FT/Tx/V(Peru)", b"Peru"),
        (b"/AP<</N 8 0 R>>", b"/FT/Tx/V(Peru)", b"Peru"),
        (b"/FT/Ch/Ff 131072/V(Peru)/Opt[(Chad)(Peru)]", b"", b"Peru"),
        (b"", b"/FT/Ch/V[(TD)(PE)]/Opt[[(TD)(Chad)][(FJ)(Fiji)][(PE)(Peru)]]", b"Chad\\nPeru"),
        (b"/FT/Btn/V/Yes", b"", b"X"),
        (b"/AS/One", b"/FT/Btn/V/One", b"X"),
        (b"/AS/Off", b"/FT/Btn/V/One", b""),
        (b"/V(Secret)", b"/FT/Tx/Ff 8192", b""),
        (b"", b"/FT/Tx", b""),
    ],
)
def test_the_value_of_a_field_that_has_lost_its_form(own, parent, words):
    box = annotated(b"/Subtype/FreeText/Rect[0 0 300 100]/DA(/Helv 40 Tf)/Contents(%s)" % words)
    page = read(field(own, parent))
    assert (page.tobytes(), ink(page).any()) == (read(box).tobytes(), bool(words))


@pytest.mark.parametrize("value", [b"/V%s", b"/V(CN)/Opt[[(CN)%s]]"])
def test_a_choice_in_chinese(value, install):
    data = field(b"", b"/FT/Ch/Ff 131072" + value % text_string(CHINESE), b"/AcroForm<</Fields[7 0 R]>>")
    arrow = squares(reported(data, "发票金额"))
    install(CHINESE)
    assert squares(read(data)) - arrow == pytest.approx(4, abs=0.2)


def test_what_is_meant_to_be_unseen_stays_so():
    box = b"/Rect[0 0 300 100]/Contents(Secret)"
    unseen = annotated(
        b"/Subtype/FreeText/AP<</N 6 0 R>>" + box,
        b"/Subtype/FreeText/F 32" + box,
        b"/Subtype/Widget/FT/Tx/Ff 8192/V(Secret)" + box,
        b"/Subtype/Link" + box,
        b"/Subtype/Line/Rect[0 0 0 0]",
        b"/Subtype/FreeText/Rect[9 9 9 9]/Contents(Secret)",
        extra=[stream(b"", b"/Subtype/Form/BBox[0 0 300 100]")],
    )
    assert len(read(unseen).getcolors()) == 1


def test_too_many_text_boxes_are_reported(monkeypatch):
    monkeypatch.setattr(appearances, "MAX_LETTERED", 1)
    box = b"/Subtype/FreeText/Rect[0 0 300 100]/Contents(Paid)/DA(/Helv 40 Tf)"
    assert ink(reported(annotated(box, box), "no appearance.*print it")).any()


def coded(image, coding):
    forms = {b"DCT": "JPEG", b"JPX": "JPEG2000"}
    return encode(image, forms[coding]) if coding in forms else zlib.compress(image.tobytes())


def scanned(data, coding, **options):
    return document(WHOLE_PAGE + HEADER, extra=[picture(data, b"/Filter/%sDecode" % coding)], **options)


@pytest.mark.parametrize("coding", [b"DCT", b"JPX", b"Flate", b"JBIG2", b"Unknown"])
def test_a_damaged_scan_under_a_header(coding):
    data = coded(noise(300, 100).convert("L"), coding)
    reported(scanned(b"\x01" * 200 + data[200:], coding), "picture.*damaged.*another copy")


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("coding", [b"DCT", b"Flate"])
def test_a_scan_that_stops_half_way(coding, rotation):
    data = coded(noise(300, 100).convert("L"), coding)
    reported(scanned(data[: len(data) // 2], coding, page=b"/Rotate %d" % rotation), "part of a picture")


def test_a_sound_scan_with_empty_space_raises_no_alarm():
    half = noise(300, 100).convert("L")
    half.paste(0, (0, 50, 300, 100))
    flusher = zlib.compressobj()
    unfinished = flusher.compress(half.tobytes()) + flusher.flush(zlib.Z_SYNC_FLUSH)
    scans = [(coded(half, coding), coding) for coding in (b"DCT", b"JPX", b"Flate")]
    scans += [(scans[0][0] + bytes(9), b"DCT"), (scans[2][0][:-4] + bytes(4), b"Flate"), (unfinished, b"Flate")]
    for data, coding in scans:
        assert difference(read(scanned(data, coding)).convert("L"), half) < 6


LINES = b"".join(b"BT /H 8 Tf 10 %d Td (Line %d, and/or Do %d) Tj ET\n" % (90 - 9 * at, at, at**7) for at in range(9))
DEFLATED = zlib.compress(LINES)


def drawn_by(data, filters, is_form):
    resources = b"/Resources<</Font<</H %s>>/XObject<</I 5 0 R>>>>" % HELVETICA
    content = stream(data, b"/Subtype/Form/BBox[0 0 300 100]/Filter" + filters)
    page = b"/MediaBox[0 0 300 100]/Contents[4 0 R%s]" % (b"" if is_form else b" 5 0 R") + resources
    return blank_pdf(page, extra=[stream(b"/I Do" if is_form else b"0 g"), content])


@pytest.mark.parametrize("is_form", [False, True])
def test_damaged_drawing_commands(is_form):
    altered = zlib.compress(LINES, 0).replace(b"Line 3", b"\0" * 6)  # It inflates, and only its checksum tells.
    for data in (DEFLATED[:8] + bytes(20) + DEFLATED[28:], DEFLATED[: len(DEFLATED) // 2], altered):
        reported(drawn_by(data, b"/FlateDecode", is_form), "PDF is damaged.*another copy")
        reported(drawn_by(a85encode(data) + b"~>", b"[/ASCII85Decode/FlateDecode]", is_form), "PDF is damaged")


def test_damage_that_pages_share_is_reported_on_each():
    page = b"/MediaBox[0 0 300 100]/Contents 5 0 R/Resources<</Font<</H %s>>>>" % HELVETICA
    with pytest.warns(UndrawnWarning, match="PDF is damaged") as said:
        list(load_pages(blank_pdf(page, page, extra=[stream(DEFLATED[:-20], b"/Filter/FlateDecode")]), dpi=72))
    assert len(said) == 2


def test_drawing_commands_that_are_missing():
    reported(blank_pdf(b"/MediaBox[0 0 300 100]/Contents 40 0 R"), "PDF is damaged")
    reported(document(b"/Gone Do" + HEADER), "PDF is damaged")
    reported(document(WHOLE_PAGE + HEADER).replace(b"/I 5 0 R", b"/I 9 0 R"), "PDF is damaged")


@pytest.mark.parametrize("is_form", [False, True])
def test_sound_drawing_commands_raise_no_alarm(is_form):
    flusher, whole = zlib.compressobj(), read(document(LINES)).tobytes()
    unfinished = flusher.compress(LINES) + flusher.flush(zlib.Z_SYNC_FLUSH)
    for data in (DEFLATED, DEFLATED + b"\r\n", DEFLATED[:-4], DEFLATED[:-4] + bytes(4), unfinished):
        assert read(drawn_by(data, b"/FlateDecode", is_form)).tobytes() == whole
    for blank in (drawn_by(b"", b"/FlateDecode", is_form), blank_pdf(b"/MediaBox[0 0 300 100]"), document()):
        assert read(blank).info == {}


def test_only_a_suspect_page_is_parsed_again(monkeypatch):
    opened = []
    monkeypatch.setattr(structure, "PdfReader", opened.append)
    read(drawn_by(zlib.compress(HEADER), b"/FlateDecode", is_form=True))
    read(scanned(coded(noise(300, 100).convert("L"), b"DCT"), b"DCT"))
    assert opened == []


def test_a_text_layer_that_ends_in_control_characters():
    font = HELVETICA.replace(b">>", b"/FirstChar 2/LastChar 2/Widths[200]>>")
    controls = b"BT 3 Tr /F 1 Tf 10 %%d Td (%s) Tj ET " % (b"\\002" * 1200)
    pages = load_pages(document(controls % 90 + b"BT /H 20 Tf 10 50 Td (Hello) Tj ET " + controls % 20, font))
    pages.with_text = True
    assert next(pages).info["text"].strip() == "Hello"


def test_a_page_is_drawn_though_its_text_layer_fails(monkeypatch):
    monkeypatch.setattr(pypdfium2.raw, "FPDFText_LoadPage", lambda page: None)
    pages = load_pages(document(b"0 0 32 32 re f"), dpi=72)
    pages.with_text = True
    assert (squares(page := next(pages)), page.info) == (1, {"text": ""})


def test_the_text_layer_comes_when_asked_for():
    data = document(b"BT /F 14 Tf 20 60 Td (Total due) Tj 0 -20 Td (81.50) Tj ET")
    assert load_image(data).info == {}
    pages = load_pages(data)
    pages.with_text = True
    assert next(pages).info == {"text": "Total due\n81.50"}
