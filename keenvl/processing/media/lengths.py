"""Reads from a video's header how many bytes the file should have. FFmpeg reads a cut file as a shorter one."""

import io
import struct
from typing import IO

HEADER_BYTES = 2**16
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
FLV_FILE_SIZE = b"\0\x08filesize\0"
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def lacks_bytes(file: IO[bytes], demuxer: str) -> bool:
    """Whether the file is shorter than it says. One that was written as a stream says nothing."""
    if (declared_end := _DECLARED_ENDS.get(demuxer)) is None:
        return False
    size = file.seek(0, io.SEEK_END)
    try:
        return size < declared_end(file)
    except (struct.error, ValueError):  # The field is not there.
        return False


def _read(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _after(file: IO[bytes], marker: bytes) -> int:
    return _read(file, 0, HEADER_BYTES).index(marker) + len(marker)


def _asf_end(file: IO[bytes]) -> int:
    """The end of the data object, which follows the header."""
    (flags,) = struct.unpack("<72xI", _read(file, _after(file, ASF_FILE_PROPERTIES), 76))
    if flags & 1:  # A broadcast, whose sizes mean nothing.
        return 0
    (header,) = struct.unpack("<16xQ", _read(file, 0, 24))
    (data,) = struct.unpack("<16xQ", _read(file, header, 24))
    return header + data


def _avi_end(file: IO[bytes]) -> int:
    """The end of the last RIFF chunk: a long recording has several."""
    end = 0
    while (chunk := _read(file, end, 8)).startswith(b"RIFF"):
        (size,) = struct.unpack("<4xI", chunk)
        if size == 0xFFFFFFFF:
            return 0
        end += 8 + size
    return end


def _flv_end(file: IO[bytes]) -> float:
    return struct.unpack(">d", _read(file, _after(file, FLV_FILE_SIZE), 8))[0]


def _matroska_end(file: IO[bytes]) -> int:
    """The segment's size is 1 to 8 bytes wide, as its leading zeros tell, and all ones if it is unknown."""
    start = _after(file, MATROSKA_SEGMENT)
    width = 9 - int.from_bytes(_read(file, start, 1)).bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(_read(file, start, width)) & unknown
    return 0 if size == unknown else start + width + size


_DECLARED_ENDS = {"asf": _asf_end, "avi": _avi_end, "flv": _flv_end, "matroska": _matroska_end}
