"""Taking one job through the stages. Each chunk is decoded and stored while the next is denoised."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import safetensors.torch
from torch import Tensor

from polystage.cluster.client.journal import Watcher
from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import RequestError
from polystage.cluster.media.mp4 import encode_part, join_parts
from polystage.cluster.storage.database import on_disk
from polystage.cluster.storage.job_store import Job, JobStore
from polystage.cluster.storage.threads import run_to_completion
from polystage.cluster.tasks.video.job_params import JobParams
from polystage.cluster.tasks.video.reference import Reference
from polystage.models.stage import Stage
from polystage.models.video import Frames, State, VideoPipeline

# A job's files. Parts and states are numbered by the chunks that come before them.
# The reference stays to the end, in case the job has to start again.
REFERENCE, RESULT = "reference", "video.mp4"
_PART, _STATE = "part-{}.mp4", "state-{}.safetensors"
_RECORD = 0.5  # seconds between writing how far it has got


class Render:
    def __init__(
        self,
        job: Job,
        store: JobStore,
        pipeline: Pipeline,
        video_pipeline: VideoPipeline,
        tokens: Callable[[str], tuple[list[int], int]],
    ) -> None:
        self.params = JobParams.from_json(job.request)
        self._denoised = float(job.done)  # chunks, with a part of the next
        self._job, self._store, self._folder = job, store, store.folder(job)
        self._pipeline, self._video_pipeline, self._tokens = pipeline, video_pipeline, tokens

    async def run(self) -> None:
        """From its last stored chunk to its end. Cancelling this stops the denoiser at its next step."""
        video_pipeline, video = self._video_pipeline, self.params.video
        left = range(self._job.done, video_pipeline.chunks(video))
        if left:
            await self._make(left, await asyncio.to_thread(self._stored) if left.start else await self._initial_state())
        await run_to_completion(self._finish)

    async def _make(self, chunks: range, state: State) -> None:
        """Only one chunk waits to be stored, which is what keeps memory flat."""
        tasks: list[asyncio.Task[Any]] = []
        recording = asyncio.create_task(self._record_progress())
        try:
            for chunk in chunks:
                tasks.append(asyncio.create_task(self._denoise(chunk, state)))
                latents = (await asyncio.gather(*tasks))[-1]
                state = self._video_pipeline.next_state(state, latents)
                tasks = [asyncio.create_task(self._decode(chunk, latents, state))]
            await asyncio.gather(*tasks)
        finally:
            for task in (recording, *tasks):
                task.cancel()
            await asyncio.gather(recording, *tasks, return_exceptions=True)

    async def _record_progress(self) -> None:
        """In the store, where every ingress reads it."""
        while True:
            await asyncio.sleep(_RECORD)
            if self._denoised > max(self._job.reached, self._job.done):
                with contextlib.suppress(RequestError):  # storing the chunk meets the same trouble, and reports it
                    await run_to_completion(self._store.reach, self._job, self._denoised)

    async def _denoise(self, chunk: int, state: State) -> Tensor:
        def watch(done: float) -> None:
            self._denoised = max(self._denoised, chunk + done)

        latents = await self._ask(
            self._video_pipeline.denoiser, self._video_pipeline.denoiser_inputs(self.params.video, state, chunk), watch
        )
        watch(1)
        return latents

    async def _initial_state(self) -> State:
        video_pipeline, encoded = self._video_pipeline, []
        prompts = [await asyncio.to_thread(self._tokens, each) for each in self.params.prompts.values()]
        rows = [await self._ask(video_pipeline.text, tokens) for tokens, _ in prompts]
        for frames in await asyncio.to_thread(self._reference_frames) if self.params.reference else []:
            job = await asyncio.to_thread(video_pipeline.encoder_inputs, frames)
            encoded.append(await self._ask(video_pipeline.encoder, job))
        return await asyncio.to_thread(video_pipeline.initial_state, self.params.video, rows, encoded)

    async def _decode(self, chunk: int, latents: Tensor, state: State) -> None:
        video_pipeline = self._video_pipeline
        frames = await self._ask(
            video_pipeline.decoder, video_pipeline.decoder_inputs(self.params.video, latents, chunk)
        )
        await run_to_completion(self._store_chunk, chunk, frames.numpy(), state)

    async def _ask(self, stage: Stage[Any], inputs: Any, watch: Watcher | None = None) -> Any:
        return await self._pipeline.stages[stage.name].value(inputs, watch)

    def _reference_frames(self) -> list[Frames]:
        with on_disk(self._folder):
            data = (self._folder / REFERENCE).read_bytes()
        return list(Reference(data, self.params, self._video_pipeline).runs())

    def _stored(self) -> State:
        with on_disk(self._folder):
            return safetensors.torch.load((self._folder / _STATE.format(self._job.done)).read_bytes())

    def _store_chunk(self, chunk: int, frames: Frames, state: State) -> None:
        tensors = safetensors.torch.save({name: each.contiguous() for name, each in state.items()})
        files = {_PART.format(chunk): encode_part(frames, self.params.fps), _STATE.format(chunk + 1): tensors}
        self._store.keep(self._job, chunk + 1, files, outdated=[_STATE.format(chunk)])

    def _finish(self) -> None:
        with on_disk(self._folder):
            _join(self._job, self._folder, self._job.done, self._folder / RESULT)
        self._store.complete(self._job, RESULT)


def open_video(job: Job, folder: Path, chunks: int) -> IO[bytes]:
    """The video, or its first chunks. An open file, which stays whole if the job is deleted. It blocks."""
    with on_disk(folder):
        if job.status == "completed":
            return (folder / RESULT).open("rb")
        with tempfile.NamedTemporaryFile(prefix="polystage-") as joined:
            _join(job, folder, chunks, Path(joined.name))
            return Path(joined.name).open("rb")


def _join(job: Job, folder: Path, chunks: int, target: Path) -> None:
    join_parts((folder / _PART.format(number) for number in range(chunks)), target, job.request["fps"])
