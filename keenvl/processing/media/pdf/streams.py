"""A quick look at the streams that PDFium read for a page, since parsing the file again in Python is slow."""

import re
import zlib
from typing import IO, Any

from pypdfium2 import raw

from keenvl.processing.media.pdf.objects import Objects

MAX_CONTENT_BYTES = 2**26  # Of one stream. The rest is not checked.
STREAM_START = re.compile(rb"(?<!end)stream\r?\n\Z")
INVOCATION = re.compile(rb"Do(?<=\sDo)(?!\w)")


class WatchedFile:
    """PDFium reads a stream's data in one call, so its reads tell where the streams are."""

    def __init__(self, file: Any) -> None:
        self.reads: dict[int, int] = {}  # The last size at each offset.
        self._file, self.seek, self.tell, self.read = file, file.seek, file.tell, file.read

    def readinto(self, buffer: Any) -> int:
        self.reads[self.tell()] = len(buffer)
        return self._file.readinto(buffer)


def may_be_damaged(file: IO[bytes], reads: dict[int, int], objects: Objects) -> bool:
    """Whether a stream does not decode, or more is invoked than PDFium has found. Pictures have their own check."""
    pictures = {raw.FPDFImageObj_GetImageDataRaw(picture.handle, None, 0) for picture in objects.pictures}
    streams = invocations = 0
    for offset, size in reads.items():
        file.seek(start := max(offset - 16, 0))
        if size in pictures or not STREAM_START.search(file.read(offset - start)):
            continue
        data = file.read(min(size, MAX_CONTENT_BYTES))
        if (commands := data if data.isascii() and b"~>" not in data[-8:] else inflated(data)) is None:
            return True
        streams, invocations = streams + 1, invocations + len(INVOCATION.findall(commands))
    return invocations > len(objects.pictures) + objects.forms or not (streams or objects.texts or objects.pictures)


def inflated(data: bytes) -> bytes | None:
    """None if it is damaged. Writers may leave out the checksum, or flush without ending the stream."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        zlib.decompressobj().decompress(data[:2])
        commands = inflater.decompress(data[2:], MAX_CONTENT_BYTES)
    except zlib.error:
        return None
    if not inflater.eof:
        return commands if inflater.unconsumed_tail or data.rstrip(b"\r\n").endswith(b"\0\0\xff\xff") else None
    checksum = inflater.unused_data[:4]
    return commands if len(checksum) < 4 or int.from_bytes(checksum) in (0, zlib.adler32(commands)) else None
