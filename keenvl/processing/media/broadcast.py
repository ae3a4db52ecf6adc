"""Orders the packets of an MPEG stream, whose recordings may start and stop anywhere, and be joined end to end."""

from collections.abc import Iterable, Iterator
from typing import Any

LONGEST_PAUSE = 600  # Seconds. Over a longer gap, it is another recording's clock.
JITTER = 1  # Seconds that a careless writer's timestamps may step back.


def on_one_clock(packets: Iterable[Any]) -> Iterator[Any]:
    """The packets of one stream that can be decoded, timed so that each recording follows the one before it."""
    start = end = last_dts = keyframe_dts = None
    has_begun, shift = False, 0
    for packet in packets:
        if not packet.size:  # It flushes the decoder.
            yield packet
            continue
        if packet.dts is not None:
            step = 0 if last_dts is None else (packet.dts - last_dts) * packet.time_base
            repeats = step < 0 and packet.is_keyframe and keyframe_dts is not None and packet.dts <= keyframe_dts
            if repeats or not -JITTER <= step <= LONGEST_PAUSE:
                has_begun = False
            last_dts, keyframe_dts = packet.dts, packet.dts if packet.is_keyframe else keyframe_dts
        if not has_begun:
            if not packet.is_keyframe:
                continue
            has_begun, start = True, packet.pts
            if start is not None and end is not None:
                shift = end - start
        if packet.pts is not None:
            if start is not None and packet.pts < start:  # It refers to frames from before the recording began.
                continue
            packet.pts += shift
            frame_end = packet.pts + (packet.duration or 1)
            end = frame_end if end is None else max(end, frame_end)
        if packet.dts is not None:
            packet.dts += shift
        yield packet
