"""What scripts written for ERNIE's own processor call."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from PIL import Image

from keenvl.processing.chat import MediaItem, as_batch, split_media
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.document import load_image
from keenvl.processing.media.limits import MediaLimits
from keenvl.processing.media.video import Video, check_sampling, collect, open_clip
from keenvl.processing.options import check_known


def video_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our names for the publisher's video options, in which -1 means unset."""
    if (rule := options.get("frames_sample", "leading")) != "leading":
        raise ValueError(f'`frames_sample` can only be "leading", the publisher\'s default, not {rule!r}.')
    return {
        "num_frames" if name == "target_frames" else name: value
        for name, value in options.items()
        if name != "frames_sample" and value != -1
    }


class PublisherInterface:
    limits: MediaLimits
    _sample: Callable[[Clip, Mapping[str, Any]], list[int]]

    def eval(self) -> Self:
        """Does nothing: this processor has no training mode."""
        return self

    def process_vision_info(self, messages: Any) -> tuple[list[Image.Image], list[Video]]:
        """Read a conversation's pictures and sample its videos, for `processor(text=..., images=..., videos=...)`.

        The frames come back clean, with their times. Calling the processor draws the timestamps.
        """
        media = [item for conversation in as_batch(messages)[0] for item in split_media(conversation)[1]]
        images = [self._fetch_image(item) for item in media if item.kind == "image"]
        return images, [self._fetch_video(item) for item in media if item.kind == "video"]

    def _fetch_image(self, item: MediaItem) -> Image.Image:
        check_known(item.options, ("image_width", "image_height"), "an image item")
        image = load_image(item.source, limits=self.limits)
        size = item.options.get("image_width", image.width), item.options.get("image_height", image.height)
        self.limits.check("max_pixels", size[0] * size[1], "the resized picture")
        return image.resize(size)

    def _fetch_video(self, item: MediaItem) -> Video:
        options = video_options(item.options)
        check_known(options, ("fps", "min_frames", "max_frames", "num_frames"), "a video item")
        check_sampling(options.get("fps"), options.get("num_frames"))
        with open_clip(item.source, self.limits, fps=options.get("fps")) as clip:
            return collect(clip, self._sample(clip, options), self.limits)
