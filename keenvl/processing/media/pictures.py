"""Opens picture files with Pillow, under our limits and with our errors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from keenvl.processing.media.limits import MediaError, MediaLimits, unreadable
from keenvl.processing.media.pixels import Size, as_displayed, declared_sizes
from keenvl.processing.media.sources import HEIC, PICTURE, MediaFile

# Not all that Pillow knows: it hands EPS to Ghostscript, and claims some video files.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "AVIF", "HEIF", "BMP", "JPEG2000", "PPM", "PSD", "QOI", "ICO", "TGA")
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")


class _PillowLimits:
    """Pillow's own limits are process-wide and refuse sound files, so lift them only while some thread reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._original = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK

    @contextmanager
    def at_least(self, pixels: int) -> Iterator[None]:
        with self._lock:
            if not self._readers:
                self._original = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                # One colour profile or XMP block may take all the room that a PNG's metadata has.
                PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
            self._readers += 1
            if Image.MAX_IMAGE_PIXELS is not None:
                Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, pixels)
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
                if not self._readers:
                    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._original


_pillow_limits = _PillowLimits()


@contextmanager
def reading_picture(name: str, limits: MediaLimits) -> Iterator[None]:
    try:
        with _pillow_limits.at_least(limits.max_pixels):
            yield
    except (MediaError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise unreadable(name, f"too many pixels (MediaLimits.max_pixels is {limits.max_pixels:,})") from None
    except Exception as error:  # On a broken file, Pillow's decoders raise anything from OSError to KeyError.
        if "MAX_TEXT" in str(error):
            raise unreadable(name, "its metadata is larger than PIL.PngImagePlugin.MAX_TEXT_MEMORY") from None
        raise unreadable(name, f"the file is damaged or cut short ({error})") from error


def open_picture(media: MediaFile, limits: MediaLimits) -> Image.Image:
    """Read the header only."""
    Image.init()
    if media.content == HEIC:
        _register_heif(media.name)
    with reading_picture(media.name, limits):
        try:
            return Image.open(media.file, formats=[name for name in FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            if media.content in (PICTURE, HEIC):
                raise unreadable(media.name, "the file is damaged or cut short") from None
            cause = f"it is {media.content}, not a picture" if media.content else "it is in no known picture format"
            raise unreadable(media.name, cause) from None


def _register_heif(name: str) -> None:
    try:
        import pillow_heif
    except ImportError:
        raise unreadable(name, 'it is a HEIC picture, which needs `pip install "keenvl[heic]"`') from None
    if "HEIF" not in Image.OPEN:
        pillow_heif.register_heif_opener()


def decode_picture(image: Image.Image, name: str, limits: MediaLimits, frame: int | None = None) -> Image.Image:
    with _at_frame(image, name, limits, frame):
        return as_displayed(image, name)


def measure_picture(image: Image.Image, name: str, limits: MediaLimits, frame: int | None) -> list[Size]:
    with _at_frame(image, name, limits, frame):
        return declared_sizes(image)


@contextmanager
def _at_frame(image: Image.Image, name: str, limits: MediaLimits, frame: int | None) -> Iterator[None]:
    if getattr(image, "tile", None) and getattr(image, "fp", True) is None:
        raise unreadable(name, "its file was closed before the pixels were loaded")
    with reading_picture(name, limits):
        if frame is not None:
            image.seek(frame)
        limits.check("max_pixels", image.width * image.height, name)
        if 0 in image.size:
            raise unreadable(name, "it has no pixels")
        yield


def name_of(image: Image.Image) -> str:
    return str(getattr(image, "filename", "") or "the given image")


def is_animation(image: Image.Image, name: str, limits: MediaLimits) -> bool:
    with reading_picture(name, limits):  # Pillow reads ahead in a GIF to tell.
        return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)


@contextmanager
def borrowing(image: Image.Image, limits: MediaLimits) -> Iterator[Image.Image]:
    """Give a caller's image fit to be read, and leave it at the frame that it came at."""
    if isinstance(image, ImageFile.ImageFile) and not hasattr(image, "fp"):
        # A pickled or copied image keeps its pixels and its format's class, but not the state that the class needs.
        plain = image._new(image.im)
        plain.format = image.format
        image = plain
    frame = image.tell()
    try:
        yield image
    finally:
        if image.tell() != frame:
            with reading_picture(name_of(image), limits):
                image.seek(frame)
