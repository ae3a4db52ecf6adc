"""Peak memory and time of reading media, for a short and a ten times longer input.

Usage: python benchmarks/media_memory.py

Each case runs in a new process. Its figure is how far the peak resident size rises above what the process holds once
it has imported everything and read a tiny input. Needs Linux.
"""

import io
import multiprocessing
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import pypdfium2
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from keenvl import AutoProcessor, load_pages, load_video
from tests.support.processor_files import write_processor_files

VIDEO_SIZE, VIDEO_FPS, FRAMES = (1280, 720), 10, 32
PAGE_SIZE = (1700, 2200)  # A letter page scanned at 200 DPI.
MIB = 2**20


def texture(width, height):
    """Smooth noise, which compresses about as a photograph does."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def write_video(path, seconds):
    pixels = np.asarray(texture(*VIDEO_SIZE))
    frames = [av.VideoFrame.from_ndarray(np.roll(pixels, 4 * step, 1)).reformat(format="yuv420p") for step in range(20)]
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=VIDEO_FPS, options={"preset": "ultrafast", "g": "20"})
        stream.width, stream.height = VIDEO_SIZE
        for index in range(seconds * VIDEO_FPS):
            frame = frames[index % len(frames)]
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_pdf(path, pages):
    scan, document = io.BytesIO(), pypdfium2.PdfDocument.new()
    texture(*PAGE_SIZE).save(scan, "PDF", resolution=200)
    for _ in range(pages):  # Opened anew each time, so that the pages share no data.
        document.import_pages(pypdfium2.PdfDocument(scan.getvalue()))
    document.save(path)


def write_tiff(path, pages):
    page = texture(*PAGE_SIZE).convert("L")
    page.save(path, save_all=True, append_images=[page] * (pages - 1), compression="jpeg")


def sample_video(path, _):
    return load_video(path, num_frames=FRAMES, max_pixels=640 * 360).frames.nbytes


def process_video(path, checkpoint):
    processor = AutoProcessor.from_pretrained(checkpoint, video_min_pixels=299 * 784, video_max_pixels=1196 * 784)
    return processor(videos=path, num_frames=FRAMES).pixel_values_videos.nbytes


def walk_pages(path, _):
    return max(3 * page.width * page.height for page in load_pages(path))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(read, tiny, path, checkpoint):
    read(tiny, checkpoint)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident("VmRSS"), time.perf_counter()
    output = read(path, checkpoint)
    return output, resident("VmHWM") - before, time.perf_counter() - start


def main():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(cpu[1] if cpu else platform.machine())
    print("| Work | Input | File, MiB | Output, MiB | Peak rise, MiB | Seconds |\n|---|---|---|---|---|---|")
    cases = [
        (f"`load_video`, {FRAMES} frames at 360p", sample_video, write_video, "mp4", "s of 720p", (60, 600)),
        (f"ERNIE's processor, {FRAMES} frames", process_video, write_video, "mp4", "s of 720p", (60, 600)),
        ("`load_pages`, one page at a time", walk_pages, write_pdf, "pdf", "PDF pages", (20, 200)),
        ("`load_pages`, one page at a time", walk_pages, write_tiff, "tiff", "TIFF pages", (20, 200)),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_processor_files("ernie", folder)
        Image.new("RGB", (64, 64)).save(tiny := folder / "tiny.png")
        for title, read, write, suffix, unit, lengths in cases:
            for length in lengths:
                if not (path := folder / f"{length}.{suffix}").exists():
                    write(path, length)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    output, peak, seconds = pool.apply(measure, (read, tiny, path, folder))
                sizes = " | ".join(f"{size / MIB:.0f}" for size in (path.stat().st_size, output, peak))
                print(f"| {title} | {length} {unit} | {sizes} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
