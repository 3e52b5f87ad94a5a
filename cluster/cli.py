"""The command line. Each command imports what it needs when it runs, so that --help is instant."""

import contextlib
import dataclasses
import functools
import inspect
import json
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from polystage.actors.heap import long_lived
from polystage.cluster.bench import bench
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError

app = typer.Typer(
    help="Serve models on Ascend NPUs, Kunlun XPUs, NVIDIA GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.", show_default=False)]
Address = Annotated[
    str | None, typer.Option(help="A Ray head's host:port, or auto. Default: RAY_ADDRESS, or else an embedded Ray.")
]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of ``Options``, in place of its ``options`` parameter."""
    fields = dataclasses.fields(Options)
    flags = [
        inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=each.default,
            annotation=Annotated[each.type, typer.Option(help=each.metadata["help"], rich_help_panel="Deployment")],
        )
        for each in fields
    ]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        options = Options(**{each.name: given.pop(each.name) for each in fields})
        command(**given, options=options)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    wrapper.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in [*own, *flags]}
    return wrapper


@app.command()
@with_options
def serve(
    model: Model,
    options: Options,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on; 0 takes any free one.")] = 8000,
    address: Address = None,
) -> None:
    """Serve a model behind an OpenAI-compatible endpoint."""
    with long_lived():
        from polystage.cluster.server import Server
        from polystage.cluster.service import FIRST_QUESTION
        from polystage.cluster.terminal import Terminal

    with Server(model, options, host, port, address, Terminal()) as server:
        body = json.dumps({"model": server.model, "messages": [{"role": "user", "content": "Tell me a joke."}]})
        print(f"Serving {server.model} at {server.url}/v1\n")
        print(f"  > {FIRST_QUESTION}\n  {json.dumps(server._first_answer, ensure_ascii=False)}\n")
        print(
            f"curl {server.url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}",
            flush=True,
        )
        with contextlib.suppress(KeyboardInterrupt):
            server.wait()


@app.command()
@with_options
def run(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", show_default=False)],
    options: Options,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the answer to this file.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in the answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")] = None,
    address: Address = None,
) -> None:
    """Answer one prompt."""
    with long_lived():
        from polystage.cluster.one_shot import answer_once
        from polystage.cluster.terminal import Terminal

    if output and (output.is_dir() or not output.parent.is_dir()):
        raise PolystageError(f"Cannot write to {output}. Give -o a file in a folder that exists.")
    pieces: list[str] = []
    write = pieces.append if output else functools.partial(print, end="", flush=True)
    fields = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    answer_once(model, prompt, fields, options, address, Terminal(), write)
    if output:
        output.write_text("".join(pieces) + "\n", encoding="utf-8")
    else:
        print()


app.command()(bench)


def _interrupt(*_: object) -> None:
    # Once only: a second Ctrl-C must not cut short the clean-up that the first began.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    try:
        app()
    except PolystageError as error:
        sys.exit(f"polystage: {error}")
