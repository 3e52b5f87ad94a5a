"""The command line. Each command imports what it needs when it runs, so that --help is instant."""

import dataclasses
import functools
import inspect
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from polystage.actors.ray_env.gc_freeze import long_lived
from polystage.cluster.cli.bench import bench
from polystage.cluster.cli.vllm_flags import translate
from polystage.cluster.http.access import key_from_environment
from polystage.placement.load import Load
from polystage.placement.options import AXIS_SIZES, FLAGS, Options, flag
from polystage.platforms.errors import PolystageError

app = typer.Typer(
    help="Serve models on Ascend NPUs, Kunlun XPUs, NVIDIA GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a deployment YAML.", show_default=False)
]
Address = Annotated[
    str | None, typer.Option(help="A Ray head's host:port, or auto. Default: RAY_ADDRESS, or else an embedded Ray.")
]
_REPORT = Path("polystage-doctor.md")
_SHORT = {name: (flag(name), f"-{name[0]}p") for name in AXIS_SIZES}


def _of_load(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Load")


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of ``Options``, in place of its ``options`` parameter."""
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    names = [name for name in FLAGS if name not in {each.name for each in own}]  # run's --seed is its one request's
    flags = [
        inspect.Parameter(
            each.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=each.default,
            annotation=Annotated[
                each.type,
                typer.Option(*_SHORT.get(each.name, ()), help=each.metadata["help"], rich_help_panel="Deployment"),
            ],
        )
        for each in map(FLAGS.__getitem__, names)
    ]

    @functools.wraps(command)
    def wrapper(context: typer.Context, **given: Any) -> None:
        values = {name: given.pop(name) for name in names}
        typed = (name for name in names if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT")
        command(**given, options=Options().with_flags(**{name: values[name] for name in typed}))

    own.insert(0, inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context))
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
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="A key that requests must bear; repeat it for several. Default: POLYSTAGE_API_KEY."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Let anyone in. Otherwise, beyond loopback, a key is made if need be.")
    ] = False,
    allowed_origins: Annotated[
        str | None, typer.Option(help="Origins whose pages may call, or *. Default: none.")
    ] = None,
    route_prefix: Annotated[
        str, typer.Option(help="The path to answer under, so that servers can share a cluster.")
    ] = "/",
    address: Address = None,
) -> None:
    """Serve a model behind an OpenAI-compatible endpoint."""
    with long_lived():
        from polystage.cluster.launch.server import HttpOptions, Server
        from polystage.cluster.launch.terminal import Terminal

    terminal, http = Terminal(), HttpOptions(host, port, api_key or None, no_api_key, allowed_origins, route_prefix)
    with Server(model, options, http, address, terminal) as server:
        try:
            print(server, flush=True)
            server.wait()
        except KeyboardInterrupt:
            if not _terminated.is_set():
                raise typer.Exit(0) from None
            terminal.console.print("Finishing the requests in flight.")


@app.command()
@with_options
def apply(
    model: Model,
    options: Options,
    server: Annotated[
        str | None, typer.Option(help="Which, if there are several: a port here, or a cluster's Serve application.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray head's host:port, or auto. Default: RAY_ADDRESS, or else this machine.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Plan the change, and stop there.")] = False,
) -> None:
    """Make a running server serve these models, without stopping it. Exits with 1 if it cannot."""
    with long_lived():
        from polystage.cluster.launch.apply import apply
        from polystage.cluster.launch.terminal import Terminal

    print(*apply(model, options, server, address, dry_run, Terminal()), sep="\n")


@app.command()
@with_options
def run(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", show_default=False)],
    options: Options,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file for the text, sound or video.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="A picture's file or URL. Repeat it for several.")] = None,
    voice: Annotated[str | None, typer.Option(help="A speech model's voice. Default: alloy.")] = None,
    ref_audio: Annotated[str | None, typer.Option(help="The file or URL of a voice to clone.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="What is said in it.")] = None,
    video: Annotated[str | None, typer.Option(help="The file or URL of a video to continue.")] = None,
    size: Annotated[str | None, typer.Option(help="A video's size, such as 832x480.")] = None,
    num_frames: Annotated[int | None, typer.Option(help="A video's length.")] = None,
    extra_params: Annotated[str | None, typer.Option(help="JSON: any other fields of a video request.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in the answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")] = None,
    address: Address = None,
) -> None:
    """Answer one prompt, speak it, or make a video of it."""
    with long_lived():
        from polystage.cluster.launch.run import answer_once
        from polystage.cluster.launch.terminal import Terminal
        from polystage.cluster.tasks.run_input import RunInput

    if output:
        _check_writable(output)
    kind = output.suffix[1:].lower() if output else None
    settings = voice, ref_audio, ref_text, kind, video, size, num_frames, extra_params
    question = RunInput(prompt, max_tokens, temperature, seed, image or [], *settings)
    if output is None:
        answer_once(model, question, options, address, Terminal(), functools.partial(print, end="", flush=True))
        print()
    else:
        answer = answer_once(model, question, options, address, Terminal())
        output.write_bytes(answer if isinstance(answer, bytes) else f"{answer}\n".encode())


@app.command()
@with_options
def plan(
    model: Model,
    options: Options,
    fleet: Annotated[
        str | None, typer.Option(help="A YAML file, or cards such as 2xascend-910b. Default: here.")
    ] = None,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write it as a deployment YAML.")] = None,
    helm_values: Annotated[Path | None, typer.Option(help="Write it as values for the Helm chart.")] = None,
    concurrency: Annotated[int | None, _of_load("Requests at once. Default: 64 a card, or 16 on the CPU.")] = None,
    prompt_tokens: Annotated[int | None, _of_load("The tokens in each prompt. Default: 1024.")] = None,
    output_tokens: Annotated[int | None, _of_load("The tokens in each answer. Default: 256.")] = None,
    max_ttft_ms: Annotated[float | None, _of_load("A limit on the mean time to first token.")] = None,
    max_tpot_ms: Annotated[float | None, _of_load("A limit on the mean time per output token.")] = None,
    draft_acceptance: Annotated[float | None, _of_load("The share of draft tokens accepted. Default: 0.7.")] = None,
    cards: Annotated[
        str | None, _of_load("Find the fewest of each of these that carry it: ascend-910b,nvidia or all.")
    ] = None,
) -> None:
    """Say whether, how and how fast a model can be served, without loading it. Exits with 1 if it cannot."""
    sizes = {"concurrency": concurrency, "prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    load = Load.from_flags(**sizes, max_ttft_ms=max_ttft_ms, max_tpot_ms=max_tpot_ms, draft_acceptance=draft_acceptance)
    options = dataclasses.replace(options, load=load)
    with long_lived():
        from polystage.cluster.launch.planning import plan_or_problem, sized_fleets
        from polystage.placement.chart_values import chart_values
        from polystage.placement.deployment import deployment_text
        from polystage.placement.speed_text import show_plans, show_sizings

    files = [(path, write) for path, write in ((output, deployment_text), (helm_values, chart_values)) if path]
    if cards is not None:
        if files:
            raise PolystageError("--cards writes no file. Plan one of its answers with --fleet and its flags.")
        sizings = sized_fleets(model, options, cards, bool(fleet or address))
        if as_json:
            print(json.dumps({"fleets": [each.as_json() for each in sizings]}, indent=2))
        else:
            show_sizings(model, sizings)
        raise typer.Exit(0 if any(each.count for each in sizings) else 1)
    for path, _ in files:
        _check_writable(path)
    made = plan_or_problem(model, options, address, fleet, predicted=True)
    for path, write in files if made.fits else ():
        path.write_text(write(made.plans, made.fleet), encoding="utf-8")
    if as_json:
        print(json.dumps(made.as_json(), indent=2))
    else:
        show_plans(made.plans, made.speeds)
    raise typer.Exit(0 if made.fits else 1)


@app.command()
@with_options
def batch(
    model: Model,
    options: Options,
    source: Annotated[Path, typer.Option("--input-file", "-i", help="Requests, in OpenAI's batch JSONL.")],
    output: Annotated[Path, typer.Option("--output-file", "-o", help="Results. A rerun carries on from them.")],
    address: Address = None,
) -> None:
    """Answer a file of requests. Exits with 0 once every line has a row, even if that is an error."""
    with long_lived():
        from polystage.cluster.cli.batch import run_batch
        from polystage.cluster.launch.terminal import Terminal

    _check_writable(output)
    run_batch(model, source, output, options, address, Terminal())


@app.command()
def status(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(help="Default: POLYSTAGE_API_KEY.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show a live deployment. Exits with 1 unless every model is ready."""
    from polystage.cluster.cli.status import fetch_status, show_status

    found = fetch_status(url, api_key or key_from_environment())
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show_status(found)
    raise typer.Exit(0 if all(each["state"] == "ready" for each in found["models"]) else 1)


@app.command()
@with_options
def doctor(
    options: Options,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="Also plan this, and check at its sizes.", show_default=False),
    ] = None,
    address: Address = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where the report goes.")] = _REPORT,
) -> None:
    """Check the software, cards, kernels and collectives of every node. Exits with 1 if any check fails."""
    from polystage.cluster.cli.doctor import DoctorReport, check_nodes, nodes_to_check, plans_to_check

    if not model and (idle := sorted(options.explicit - {"simulate"})):
        raise PolystageError(f"{flag(idle[0])} is about a model. Give MODEL too, or leave it out.")
    _check_writable(output)
    report = DoctorReport(functools.partial(print, flush=True))
    plans = plans_to_check(model, options, address) if model else []
    with nodes_to_check(address or os.environ.get("RAY_ADDRESS"), options.simulate) as nodes:
        check_nodes(nodes, report, plans)
    output.write_text("\n".join(report.lines) + "\n", encoding="utf-8")
    print(f"This report is in {output}.", file=sys.stderr)
    raise typer.Exit(1 if report.problems else 0)


app.command()(bench)


def _check_writable(output: Path) -> None:
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise PolystageError(f"Cannot write to {output}. Give a file in a folder that you can write to.")


# No kind of exception could carry this: inside a call to Ray, any becomes a plain KeyboardInterrupt.
_terminated = threading.Event()


def _interrupt(number: int, _: object) -> None:
    """SIGTERM stops a command as Ctrl-C does, except that a server first drains."""
    # A second signal must not cut short the clean-up that the first began, though Ctrl-C may still end a drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(number, signal.SIG_IGN)
    if number == signal.SIGTERM:
        _terminated.set()
    raise KeyboardInterrupt


def _carried_over(words: list[str]) -> list[str]:
    """For the commands that deploy a model."""
    command = getattr(typer.main.get_command(app), "commands", {}).get(words[0]) if words else None
    own = {name for each in command.params for name in (*each.opts, *each.secondary_opts)} if command else set()
    if "--served-model-name" not in own:
        return words
    kept, dropped = translate(words[1:], own)
    if dropped:
        print(f"These flags are not needed here, and are ignored: {' '.join(dropped)}", file=sys.stderr)
    return [words[0], *kept]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a name's or an answer's characters
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        app(_carried_over(sys.argv[1:]))
    except PolystageError as error:
        sys.exit(f"polystage: {error}")
