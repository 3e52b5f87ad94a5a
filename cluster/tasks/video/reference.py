"""The picture that a video starts from, or the video that it continues, as the frames that the model reads."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.media.pictures import is_picture, read_picture
from polystage.cluster.media.video import Video
from polystage.cluster.tasks.video.job_params import JobParams
from polystage.models.video import Frames, VideoPipeline


class Reference:
    """Its methods block."""

    def __init__(self, data: bytes, params: JobParams, video_pipeline: VideoPipeline) -> None:
        field, self._video_params, self._video_pipeline = str(params.reference), params.video, video_pipeline
        self.warnings: list[str] = []
        self._source: Image.Image | Video
        if field == "image_reference" or (field == "input_reference" and is_picture(data)):
            self._source = source = read_picture(data, field)
            width, height = source.size
        else:
            self._source = video = Video(data, field)
            width, height = video.width, video.height
            if video.frames < video_pipeline.chunk_frames:
                needed = video_pipeline.chunk_frames
                message = f"{field} has {video.frames} frames, and the model needs {needed} to continue it."
                raise InvalidRequest(f"{message} Send a longer video, or a picture.", field)
            if abs(video.rate / params.fps - 1) > 0.1:
                self.warnings.append(f"{field} has {video.rate:.3g} frames a second, so its motion will change speed.")
        if abs(width / height / (params.video.width / params.video.height) - 1) > 0.1:
            self.warnings.append(f"{field} is {width}x{height}, so it was cropped to the shape of the video.")

    def runs(self) -> Iterator[Frames]:
        source = self._source
        runs = self._video_pipeline.reference_runs(source.frames if isinstance(source, Video) else 1)
        if isinstance(source, Video):
            frames = map(self._fitted, source.read([index for run in runs for index in run]))
            return (np.stack([next(frames) for _ in run]) for run in runs)
        return (np.repeat(self._fitted(source)[None], len(run), 0) for run in runs)

    def _fitted(self, image: Image.Image) -> Frames:
        """It fills the part of the canvas that is kept, and is mirrored into the rest."""
        size = self._video_params.width, self._video_params.height
        sides, ends = (
            (whole - kept) // 2 for whole, kept in zip(self._video_pipeline.canvas(*size), size, strict=True)
        )
        pixels = np.asarray(ImageOps.fit(image, size, Image.Resampling.LANCZOS))
        return np.pad(pixels, ((ends, ends), (sides, sides), (0, 0)), "symmetric")
