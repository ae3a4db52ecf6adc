"""Every sample file gives its manifest's result, from the loaders and through each family's processor."""

import re
from itertools import chain

import pytest
from PIL import Image

from keenvl.processing import MediaError, load_image, load_pages, load_video
from tests.processing.helpers import assert_same, image, process, user, video
from tests.support.media import difference, draw

CAUSES = {
    "the file is empty": "empty",
    "the file is cut short": "cut short",
    "it is an HTML page, not a picture": "HTML page, not a picture",
    "it has no video stream": "no video stream",
    "it has too many pixels": "too many pixels",
}


def entries(media, expect, *kinds):
    folder, manifest = media
    found = [(folder / name, facts) for name, facts in manifest.items() if facts["expect"] == expect]
    found = [(path, facts) for path, facts in found if facts["kind"] in kinds]
    assert found
    return found


def forms(path):
    """The path, and the opened image if Pillow can open it."""
    yield path
    try:
        opened = Image.open(path)
    except (OSError, Image.DecompressionBombError):
        return
    with opened:
        yield opened


def test_the_manifest_is_whole(media):
    assert len(media[1]) == 50


def test_pictures_match_their_reference(media):
    for path, facts in entries(media, "same", "image"):
        with Image.open(media[0] / facts["reference"]) as reference:
            for source in chain(forms(path), [path.read_bytes()]):
                assert difference(load_image(source), reference.convert("RGB")) <= facts["tolerance"], path.name


def test_documents_give_every_page(media):
    for path, facts in entries(media, "works", "image", "document"):
        for source in forms(path):
            pages = list(load_pages(source, dpi=72))
            assert [page.size for page in pages] == [facts["size"]] * facts["pages"], path.name
            if facts["kind"] == "document":
                closest = [min((1, 2, 3), key=lambda number: difference(page, draw(number))) for page in pages]
                assert closest == [1, 2, 3]


def test_videos_give_upright_frames_and_true_times(media):
    for path, facts in entries(media, "works", "video"):
        for source in forms(path):
            clip = load_video(source, fps=1000)
            assert clip.times == pytest.approx(facts["times"]), path.name
            assert clip.frames.shape == (facts["frames"], *facts["size"][::-1], 3)
            assert difference(clip.frames[0], draw()) <= facts["tolerance"], path.name


def test_processors_read_pictures_and_documents_through_the_loaders(media, processor):
    for path, _ in entries(media, "same", "image") + entries(media, "works", "image", "document"):
        expected = process(processor, user(*map(image, load_pages(path))))
        for source in forms(path):
            inputs = process(processor, user(image(source)))
            assert_same({"pixels": inputs.pixel_values}, {"pixels": expected.pixel_values})
            counts = [(each.input_ids == processor.image_token_id).sum() for each in (inputs, expected)]
            assert counts[0] == counts[1] > 0, path.name


def test_processors_read_videos_through_the_loader(media, processor):
    for path, _ in entries(media, "works", "video"):
        expected = process(processor, user(video(load_video(path, num_frames=1))))
        for source in forms(path):
            assert_same(process(processor, user(video(source, num_frames=1))), expected)
        assert process(processor, user(video(path))).input_ids.numel() >= expected.input_ids.numel()


def test_broken_files_are_refused_by_name_and_cause(media, processor):
    for path, facts in entries(media, "refused", "image", "video"):
        load, item = (load_video, video) if facts["kind"] == "video" else (load_image, image)
        message = f"{re.escape(path.name)}.*{CAUSES[facts['cause']]}"
        for source in forms(path):
            with pytest.raises(MediaError, match=message):
                load(source)
        for source in forms(path):
            with pytest.raises(MediaError, match=message):
                process(processor, user(item(source)))
