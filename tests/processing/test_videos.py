import io
import random
import struct
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from keenvl.processing import MediaError, MediaLimits, Video, load_image, load_video
from tests.support.media import difference, draw, encode, film, frame_number, noise, numbered_film

av = pytest.importorskip("av")

FORMATS = [
    {"form": "mp4"},
    {"form": "mp4", "container_options": {"movflags": "frag_keyframe+empty_moov"}},
    {"form": "mov", "codec": "mpeg4"},
    {"form": "matroska"},
    {"form": "webm", "codec": "libvpx"},
    {"form": "avi"},
    {"form": "avi", "codec": "mpeg4"},
    {"form": "mpegts"},
    {"form": "mpeg", "codec": "mpeg2video"},
    {"form": "flv"},
    {"form": "h264"},
    {"form": "asf", "codec": "wmv2"},
]


def one_frame(picture, prepare, codec="libx264", pixel_format="yuv444p", form="mp4", **reformat):
    buffer = io.BytesIO()
    with av.open(buffer, "w", form) as container:
        stream = container.add_stream(codec, rate=10, options={"crf": "0"})
        (stream.width, stream.height), stream.pix_fmt = picture.size, pixel_format
        prepare(stream)
        frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgba" if picture.mode == "RGBA" else "rgb24")
        container.mux(stream.encode(frame.reformat(format=pixel_format, **reformat)) + stream.encode())
    return buffer.getvalue()


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_sampled_frames_are_the_ones_at_their_times(options):
    data = numbered_film(100, 25, **options)
    for count in (100, 7, 2):
        clip, expected = load_video(data, num_frames=count), [index * 100 // count for index in range(count)]
        assert list(map(frame_number, clip.frames)) == expected
        assert clip.times == pytest.approx([index / 25 for index in expected])


def test_sampling_by_rate_follows_the_clock():
    assert load_video(numbered_film(60, Fraction(30000, 1001))).times == pytest.approx([0, 0.5005, 1.001, 1.5015])
    assert load_video(film([0, 100, 200, 300, 1000, 3000]), fps=1).times == [0, 1, 3]


def test_a_trimmed_mp4_starts_at_its_edit():
    buffer = io.BytesIO()
    with av.open(io.BytesIO(numbered_film(30))) as source, av.open(buffer, "w", "mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                shift = int(Fraction(1, 2) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                target.mux(packet)
    clip = load_video(buffer, fps=1)
    assert (list(map(frame_number, clip.frames)), clip.times) == ([5, 15, 25], [0, 1, 2])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_display_matrix_is_applied(degrees, mirrored):
    stored = draw().resize((96, 64))
    shown = stored.rotate(degrees, expand=True)
    shown = shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown
    data = one_frame(stored, lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    assert difference(load_video(data).frames[0], shown) < 1


def test_wide_pixels_are_made_square():
    data = one_frame(noise(64, 48), lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(3, 2)))
    assert load_video(data).frames.shape == (1, 48, 96, 3)


@pytest.mark.parametrize("color_range", [1, 2])
def test_the_colour_matrix_and_range_are_honoured(color_range):
    def tag_as_bt709(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, color_range

    picture = Image.new("RGB", (32, 32), (30, 200, 60))
    data = one_frame(picture, tag_as_bt709, dst_colorspace="ITU709", dst_color_range=color_range)
    assert difference(load_video(data).frames[0], picture) < 1.5


def test_a_transparent_video_is_laid_on_white():
    data = one_frame(Image.new("RGBA", (16, 16)), lambda _: None, "qtrle", "argb", "mov")
    assert load_video(data).frames.min() == 255


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP"])
def test_animations_keep_their_delays(form):
    frames = [Image.new("RGB", (8, 8), (shade,) * 3) for shade in (0, 100, 200)]
    data = encode(frames[0], form, save_all=True, append_images=frames[1:], duration=[200, 700, 50], lossless=True)
    clip = load_video(data, fps=100)
    assert (clip.times, clip.frames[:, 0, 0, 0].tolist()) == ([0, 0.2, 0.9], [0, 100, 200])
    assert load_image(data).getpixel((0, 0)) == (0, 0, 0)


def test_frames_in_memory():
    frames = np.stack([np.ones((6, 8, 3), np.uint8), np.asarray(noise(8, 6))])
    for source in (frames, frames.transpose(0, 3, 1, 2).astype(float), [Image.fromarray(frame) for frame in frames]):
        clip = load_video(source, fps=4)
        assert np.array_equal(clip.frames, frames)
        assert clip.times == [0, 0.25]
    assert load_video(Video(frames, [3.0, 8.0])).times == [3, 8]


def test_frames_shrink_to_max_pixels():
    assert load_video(numbered_film(2), max_pixels=48 * 32).frames.shape == (1, 32, 48, 3)


@pytest.mark.parametrize("options", [{"form": "matroska"}, {"form": "webm", "codec": "libvpx"}, {"form": "mp4"}])
def test_a_video_cut_anywhere_is_refused(options):
    data = numbered_film(100, **options)
    for length in random.Random(0).sample(range(20, len(data) * 4 // 5), 15):
        with pytest.raises(MediaError, match="cut short"):
            load_video(data[:length], num_frames=1)


@pytest.mark.parametrize(
    ("form", "codec"), [("asf", "wmv2"), ("avi", "mpeg4"), ("flv", "flv"), ("matroska", "libx264")]
)
def test_a_video_cut_between_frames_is_refused(form, codec):
    data = numbered_film(100, form=form, codec=codec)
    with av.open(io.BytesIO(data)) as container:
        starts = sorted({packet.pos for packet in container.demux() if packet.size})
    for length in (starts[len(starts) // 2], *starts[-2:]):
        with pytest.raises(MediaError, match="cut short"):
            load_video(data[: length - 8 * (form == "avi")], num_frames=1)


@pytest.mark.parametrize(("form", "codec"), [("asf", "wmv2"), ("avi", "mpeg4"), ("flv", "flv"), ("webm", "libvpx")])
def test_a_video_written_to_a_pipe_declares_no_length(form, codec):
    assert len(load_video(numbered_film(20, form=form, codec=codec, seekable=False), fps=100).times) == 20


def test_a_whole_video_that_overstates_its_size():
    avi, flv = numbered_film(20, form="avi"), numbered_film(20, form="flv")
    avi = avi[:4] + struct.pack("<I", len(avi)) + avi[8:]
    flv = flv.replace(struct.pack(">d", len(flv)), struct.pack(">d", len(flv) + 99))
    assert [len(load_video(data, fps=100).times) for data in (avi, flv)] == [20, 20]


def test_a_cut_gif_is_refused():
    data = encode(noise(8, 8), "GIF", save_all=True, append_images=[noise(8, 8, 1)], duration=100)
    second = data.rindex(b"!\xf9\x04")
    for length in range(second + 9, second + 24):  # Within the second frame itself.
        with pytest.raises(MediaError, match="cut short"):
            load_video(data[:length])


@pytest.mark.parametrize(("form", "codec"), [("mpegts", "libx264"), ("mpegts", "mpeg2video"), ("mpeg", "mpeg2video")])
@pytest.mark.parametrize(("count", "clock"), [(40, 0), (10, 0), (40, 3600)])
def test_joined_broadcast_recordings_play_in_turn(form, codec, count, clock):
    first = numbered_film(count, 25, form=form, codec=codec, container_options={"output_ts_offset": str(clock)})
    clip = load_video(first + numbered_film(30, 25, form=form, codec=codec), fps=100)
    assert list(map(frame_number, clip.frames)) == [*range(count), *range(30)]
    assert clip.times == pytest.approx([index / 25 for index in range(count + 30)])


def test_joined_matroska_files_are_refused():
    with pytest.raises(MediaError, match="timestamps start again"):
        load_video(numbered_film(20, form="matroska") * 2)


def test_a_cut_mp4_whose_index_comes_first_is_refused(tmp_path):
    with av.open(io.BytesIO(numbered_film(100))) as source:
        with av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    target.mux(packet)
        data = (tmp_path / "a.mp4").read_bytes()
    assert load_video(data, num_frames=1).times == [0]
    for length in random.Random(0).sample(range(data.index(b"mdat"), len(data) * 9 // 10), 10):
        with pytest.raises(MediaError, match="cut short"):
            load_video(data[:length], num_frames=1)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_broadcast_recording_may_start_and_stop_anywhere(codec):
    data, rng = numbered_film(100, 25, form="mpegts", codec=codec), random.Random(0)
    for _ in range(12):
        start, end = rng.randrange(len(data) // 4), rng.randrange(len(data) * 3 // 4, len(data))
        clip = load_video(data[start:end], fps=100)
        numbers = list(map(frame_number, clip.frames))
        assert len(numbers) > 30
        assert clip.times == pytest.approx([(number - numbers[0]) / 25 for number in numbers])


def test_limits():
    data = numbered_film(30)
    assert len(load_video(data, limits=MediaLimits(max_frames=6, max_pixels=96 * 64)).times) == 6
    with pytest.raises(MediaError, match="too many frames"):
        load_video(data, limits=MediaLimits(max_frames=5))
    with pytest.raises(MediaError, match="too many pixels"):
        load_video(data, limits=MediaLimits(max_pixels=96 * 64 - 1))


def test_mistakes():
    data = numbered_film(2)
    for source, options, cause in [
        (data, {"fps": 1, "num_frames": 2}, "not both"),
        (data, {"fps": 0}, "`fps` must be a positive number"),
        (data, {"num_frames": 1.5}, "`num_frames` must be a positive whole number"),
        ([], {}, "there are none"),
        (np.zeros((8, 8, 3)), {}, "shape"),
        (Video(np.zeros((2, 8, 8, 3)), [1.0]), {}, "ascending times"),
        (encode(draw(), "PDF"), {}, "a PDF, not a video"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_video(source, **options)
    with pytest.raises(MediaError, match="a video, not a picture"):
        load_image(data)
