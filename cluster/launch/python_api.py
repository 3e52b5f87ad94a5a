"""The Python API. ``options`` are the command line's flags as keywords, such as ``max_model_len=4096``."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from polystage.cluster.launch.planning import plan_or_problem, sized_fleets
from polystage.cluster.launch.server import HttpOptions, Server
from polystage.cluster.launch.terminal import Terminal
from polystage.placement.load import Load
from polystage.placement.options import Options


def serve(
    model: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | Sequence[str] | None = None,
    no_api_key: bool = False,
    allowed_origins: str | Sequence[str] | None = None,
    route_prefix: str = "/",
    address: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Server:
    """Serve a model, and return once it has answered a request. Port 0 takes any free one.

    It runs on the Ray that this process is connected to, or the one at ``address`` or ``RAY_ADDRESS``, or else an
    embedded one.
    """
    http = HttpOptions(host, port, api_key, no_api_key, allowed_origins, route_prefix)
    return Server(os.fspath(model), Options().with_flags(**options), http, address, Terminal(quiet))


def application(args: dict[str, Any]) -> Any:
    """The builder that a Serve config names as ``polystage:application``."""
    from polystage.cluster.launch.builder import build

    return build(args)


def plan(
    model: str | os.PathLike[str],
    *,
    fleet: str | os.PathLike[str] | None = None,
    address: str | None = None,
    cards: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Whether, how and how fast a model can be served, as ``polystage plan --json`` gives it."""
    load = Load.from_flags(**{each.name: options.pop(each.name, None) for each in dataclasses.fields(Load)})
    name, asked = os.fspath(model), dataclasses.replace(Options().with_flags(**options), load=load)
    if cards is not None:
        return {"fleets": [each.as_json() for each in sized_fleets(name, asked, cards, bool(fleet or address))]}
    return plan_or_problem(name, asked, address, os.fspath(fleet) if fleet else None, predicted=True).as_json()


def run(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    images: Sequence[str | os.PathLike[str]] = (),
    voice: str | None = None,
    ref_audio: str | os.PathLike[str] | None = None,
    ref_text: str | None = None,
    video: str | os.PathLike[str] | None = None,
    size: str | None = None,
    num_frames: int | None = None,
    extra_params: dict[str, Any] | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    address: str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Any:
    """Load a model, answer one prompt and let the model go. ``images``, ``ref_audio`` and ``video`` are files or URLs.

    The answer is text, or the bytes of a WAV file from a speech model and of an MP4 file from a video model.
    """
    from polystage.cluster.launch.run import answer_once
    from polystage.cluster.tasks.run_input import RunInput

    pictures, recording = [os.fspath(each) for each in images], os.fspath(ref_audio) if ref_audio else None
    settings = voice, recording, ref_text, "", os.fspath(video) if video else None, size, num_frames, extra_params
    question = RunInput(prompt, max_tokens, temperature, seed, pictures, *settings)
    return answer_once(os.fspath(model), question, Options().with_flags(**options), address, Terminal(quiet))
