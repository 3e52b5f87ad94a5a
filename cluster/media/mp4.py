"""Writing H.264 in MP4 as browsers play it: in parts that each stand alone, and are joined without being decoded."""

import contextlib
import errno
import io
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Without B-frames, a part's packets are in the order of its frames. Stitchable parts all have the same headers.
_ENCODER = {"preset": "veryfast", "crf": "18", "bf": "0", "x264-params": "stitchable=1"}
_THREADS = 4  # the output depends on their number, and a job may be taken up on another machine
_BT709, _LIMITED = 1, 1
_SHEET_COLUMNS, _SHEET_MOST, _SHEET_SIDE = 10, 100, 160


def _rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def encode_part(frames: NDArray[np.uint8], fps: float) -> bytes:
    """``frames`` are [count, height, width, RGB], with even sides."""
    data = io.BytesIO()
    with av.open(data, "w", "mp4") as file:
        stream = file.add_stream("libx264", _rate(fps), _ENCODER)
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.thread_count = _LIMITED, _THREADS
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return data.getvalue()


def join_parts(parts: Iterable[Path], target: Path, fps: float) -> None:
    """One part is in memory at a time. The index goes first, so that playing can begin before the file is all there."""
    count, tick = 0, 1 / _rate(fps)
    try:
        with av.open(str(target), "w", "mp4", options={"movflags": "+faststart"}) as whole:
            stream: Any = None
            for path in parts:
                with av.open(io.BytesIO(path.read_bytes()), "r", "mp4") as part:
                    stream = stream or whole.add_stream_from_template(part.streams.video[0])
                    for packet in (each for each in part.demux(video=0) if each.size):
                        packet.stream, packet.time_base = stream, tick
                        packet.pts, packet.dts, packet.duration = count, count, 1
                        whole.mux(packet)
                        count += 1
    except av.FFmpegError as error:
        code = error.errno if error.errno in errno.errorcode else errno.EIO
        raise OSError(code, error.strerror) from None


def thumbnail(video: Any) -> bytes:
    """The first frame of an open file, as WebP."""
    with av.open(video, "r", "mp4") as file:
        return _saved(next(file.decode(video=0)).to_image(), "WEBP")


def spritesheet(video: Any) -> bytes:
    """Small key frames from all through an open file, in rows, as JPEG."""
    cells: list[Image.Image] = []
    with av.open(video, "r", "mp4") as file:
        stream = file.streams.video[0]
        stream.codec_context.skip_frame, gap = "NONKEY", (stream.duration or 0) / _SHEET_MOST
        for frame in file.decode(stream):
            if (frame.pts or 0) >= len(cells) * gap:
                cells.append(frame.to_image())
                cells[-1].thumbnail((_SHEET_SIDE, _SHEET_SIDE))
    (width, height), columns = cells[0].size, min(len(cells), _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * width, -(-len(cells) // columns) * height))
    for number, cell in enumerate(cells):
        sheet.paste(cell, (number % columns * width, number // columns * height))
    return _saved(sheet, "JPEG")


def _saved(image: Image.Image, kind: str) -> bytes:
    with contextlib.closing(io.BytesIO()) as data:
        image.save(data, kind)
        return data.getvalue()
