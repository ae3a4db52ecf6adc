"""Which frames a processor takes, what it draws on them, and how it fits them into the context."""

import base64
import shutil
import sys

import numpy as np
import pytest
import torch

from keenvl import AutoProcessor, Video, load_video
from tests.processing.helpers import assert_same, image, process, user, video
from tests.support.media import draw, encode, film, frame_number, noise, numbered_film

pytest.importorskip("av")


@pytest.fixture
def publisher(files):
    """ERNIE with the published frame counts."""
    return AutoProcessor.from_pretrained(files("ernie"), video_min_frames=16, video_max_frames=180)


def sampled(processor, data, **options):
    return processor.process_vision_info(user(video(data, **options)))[1][0]


@pytest.mark.parametrize(
    ("count", "fps", "expected"),
    [
        (7, 10, list(range(7))),  # Fewer than 16 frames: all.
        (40, 10, [index * 40 // 16 for index in range(16)]),  # Under 16 half seconds: 16 spans.
        (83, 10, list(range(0, 83, 5))),  # One every half second, the last included.
        (200, 25, [round(index * 12.5) for index in range(16)]),  # Halves round to even.
        (400, 4, [index * 400 // 180 for index in range(180)]),  # Over 180: 180 spans.
    ],
)
def test_ernie_samples_as_its_publisher_does(publisher, count, fps, expected):
    clip = sampled(publisher, numbered_film(count, fps))
    assert list(map(frame_number, clip.frames)) == expected
    assert clip.times == pytest.approx([index / fps for index in expected])


def test_a_variable_rate_is_sampled_by_time(qwen):
    inputs = process(qwen, user(video(film([0, 100, 200, 300, 400, 500, 2000, 4000, 6000]), num_frames=4)))
    assert qwen.decode(inputs.input_ids[0], skip_special_tokens=True).count("<1.0 seconds><5.0 seconds>") == 1


def test_the_model_cards_script_draws_each_timestamp_once(ernie, tmp_path):
    (tmp_path / "a.mp4").write_bytes(numbered_film(30))
    draw().save(tmp_path / "a.png")
    messages = user(
        "Describe these.",
        {"type": "video_url", "video_url": {"url": str(tmp_path / "a.mp4")}},
        {"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}},
    )
    ernie.eval()
    text = ernie.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images, videos = ernie.process_vision_info(messages)
    for _ in range(2):  # A first call leaves the frames clean.
        inputs = ernie(text=[text], images=images, videos=videos, padding=True, return_tensors="pt")
        assert_same(inputs, process(ernie, messages))
    assert not torch.equal(
        inputs.pixel_values_videos, process(ernie, messages, draw_on_frames=False).pixel_values_videos
    )


def test_the_publishers_item_options(ernie):
    data = numbered_film(30)
    assert sampled(ernie, data, target_frames=3, fps=-1, frames_sample="leading").times == [0, 1, 2]
    with pytest.raises(ValueError, match="frames_sample"):
        sampled(ernie, data, frames_sample="rand")
    item = {"type": "image_url", "image_url": {"url": encode(draw(), "PNG"), "image_width": 50, "image_height": 20}}
    assert ernie.process_vision_info(user(item))[0][0].size == (50, 20)
    assert ernie.process_vision_info([{"role": "user", "content": "Hello"}]) == ([], [])


def test_chosen_frames_keep_their_times(qwen):
    frames = np.stack([noise(64, 64, seed) for seed in range(6)])

    def stamps(source, **options):
        text = qwen.decode(process(qwen, user(video(source)), **options).input_ids[0], skip_special_tokens=True)
        return text.split("\n")[1].replace(" seconds", "")

    assert stamps(Video(frames, [10, 10.2, 10.4, 10.6, 70, 72])) == "<10.1><10.5><71.0>"
    assert stamps(frames) == "<0.2><1.2><2.2>"
    assert stamps(frames, fps=0.5) == "<1.0><5.0><9.0>"
    assert stamps(frames, num_frames=2) == "<1.2>"
    with pytest.raises(ValueError, match="contradicts num_frames"):
        stamps(frames, num_frames=2, do_sample_frames=False)


@pytest.mark.parametrize("family", ["smolvlm", "lightonocr"])
def test_a_family_without_video_takes_frames_as_pictures(processor, family):
    data, options = numbered_film(20), {"do_image_splitting": False} if family == "smolvlm" else {}
    pictures = [image(frame, **options) for frame in load_video(data).frames]
    assert len(pictures) == 4
    assert_same(
        process(processor, user(video(data), image(draw()))), process(processor, user(*pictures, image(draw())))
    )


def test_videos_are_fitted_to_the_context(processor):
    context, clip = 160, np.zeros((120, 96, 96, 3), np.uint8)
    conversation = user(video(clip), video(clip), "What happens?")
    assert process(processor, conversation).input_ids.shape[1] > context
    processor.context_length = context
    with pytest.warns(UserWarning, match="fit in the model's context"):
        assert context // 3 < process(processor, conversation).input_ids.shape[1] <= context * 7 // 8 + 1
    with pytest.raises(ValueError, match="fit in the model's context"):
        process(processor, conversation, num_frames=120)
    with pytest.raises(ValueError, match="Only 0 of"):
        process(processor, user(video(clip), "word " * context))


def test_the_arguments_that_transformers_serve_passes(processor):
    conversation = user(
        {"type": "video", "url": "data:video/mp4;base64," + base64.b64encode(numbered_film(4)).decode()}
    )
    with pytest.warns(UserWarning, match="no audio"):
        inputs = process(processor, conversation, tools=None, num_frames=32, load_audio_from_video=True)
    assert_same(inputs, process(processor, conversation, do_sample_frames=False))


def test_frames_shrink_before_any_is_dropped(ernie):
    conversation = user(video(np.zeros((40, 56, 84, 3), np.uint8)))
    assert process(ernie, conversation).video_grid_thw.tolist() == [[40, 4, 6]]
    ernie.context_length = 100
    assert process(ernie, conversation).video_grid_thw.tolist() == [[40, 2, 4]]


def test_a_processor_outlives_its_folder(ernie, tmp_path):
    ernie.save_pretrained(tmp_path / "gone")
    loaded = AutoProcessor.from_pretrained(tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")
    assert_same(process(loaded, user(video([draw()]))), process(ernie, user(video([draw()]))))


def test_only_timestamps_need_the_font(files, ernie, tmp_path, monkeypatch):
    ernie.save_pretrained(tmp_path / "with_font")
    conversation = user(video([draw()]))
    monkeypatch.setitem(sys.modules, "font_roboto", None)
    assert_same(
        process(AutoProcessor.from_pretrained(tmp_path / "with_font"), conversation), process(ernie, conversation)
    )

    fontless = AutoProcessor.from_pretrained(files("ernie"))
    fontless.save_pretrained(tmp_path / "without")
    assert_same(process(fontless, user(image(draw()))), process(ernie, user(image(draw()))))
    with pytest.raises(OSError, match="pip install font-roboto"):
        process(fontless, conversation)
