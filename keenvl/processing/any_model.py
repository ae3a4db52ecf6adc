"""A conversation's inputs from any processor. transformers' own get their files from keenvl's readers."""

from contextlib import closing
from typing import Any

from transformers import BatchFeature
from transformers.video_utils import VideoMetadata

from keenvl.processing.base import Processor
from keenvl.processing.chat import Message
from keenvl.processing.media.document import load_pages
from keenvl.processing.media.video import Video, load_video

# A processor's own sampling comes after ours, so all these frames are held at once.
FRAME_PIXELS = 1280 * 720
_TO_TENSORS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


def chat_inputs(processor: Any, messages: list[Message], may_think: bool = True) -> BatchFeature:
    """What `generate` needs to answer `messages`, whose contents are lists of items."""
    if isinstance(processor, Processor):
        has_switch, options = processor.has_thinking_switch, {}
    else:
        videos: list[Video] = []
        messages = [message | {"content": _decoded(message["content"], videos)} for message in messages]
        if videos and getattr(processor, "video_processor", None) is None:
            raise ValueError(f"This model takes no video: {type(processor).__name__} has no video processor.")
        options = {"video_metadata": list(map(_metadata, videos))} if videos else {}
        if not processor.chat_template:
            return _without_template(processor, messages, videos, options)
        has_switch = "enable_thinking" in str(processor.chat_template)
    variables = {"enable_thinking": False} if has_switch and not may_think else {}
    return processor.apply_chat_template(messages, **_TO_TENSORS, processor_kwargs=options, **variables)


def _decoded(content: list[dict[str, Any]], videos: list[Video]) -> list[dict[str, Any]]:
    """With a picture for each page and frames for each video, which is also added to `videos`."""
    items = []
    for item in content:
        if item["type"] == "image":
            with closing(load_pages(item["image"])) as pages:
                items += [{"type": "image", "image": page} for page in pages]
        elif item["type"] == "video":
            videos.append(load_video(item["video"], max_pixels=FRAME_PIXELS))
            items.append({"type": "video", "video": videos[-1].frames})
        else:
            items.append(item)
    return items


def _metadata(video: Video) -> VideoMetadata:
    """As if the sampled frames were the whole video."""
    count, height, width, _ = video.frames.shape
    span = video.times[-1] - video.times[0]
    fps = (count - 1) / span if span else 1.0
    return VideoMetadata(count, fps, width, height, duration=count / fps, frames_indices=list(range(count)))


def _without_template(
    processor: Any, messages: list[Message], videos: list[Video], options: dict[str, Any]
) -> BatchFeature:
    """A model such as PaliGemma knows no turns, so it gets the last text as it stands, with all the media so far."""
    images = [item["image"] for message in messages for item in message["content"] if item["type"] == "image"]
    text = "".join(item["text"] for item in messages[-1]["content"] if item["type"] == "text")
    media = {"videos": [video.frames for video in videos]} if videos else {}
    return processor(images=images or None, text=text, return_tensors="pt", **media, **options)
