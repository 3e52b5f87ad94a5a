"""The `polystage bench` command."""

import json
import random
from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Annotated

import typer

from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.cluster.cli.loadgen import LoadReport


def bench(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Model to ask.", show_default="the first one served")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="Sent as a bearer token.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests in flight at once.")] = 1,
    requests: Annotated[
        int | None, typer.Option(min=1, help="Requests in all.", show_default="4 x concurrency")
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Length of a prompt, chat template included.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="Length of an answer.")] = 64,
    seed: Annotated[
        int | None, typer.Option(help="Repeat a run's prompts, which the server may have cached.", show_default="new")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Load-test any OpenAI endpoint: throughput, first-token and inter-token times."""
    from polystage.cluster.cli.loadgen import Workload, connect, measure  # aiohttp would slow every --help

    seed = random.randrange(2**32) if seed is None else seed
    workload = Workload(concurrency, requests or 4 * concurrency, prompt_tokens, output_tokens, seed)
    report = measure(connect(url, prompt_tokens, model, api_key), workload)
    typer.echo(json.dumps(asdict(report), indent=2) if as_json else render(report))
    if report.failed:
        raise PolystageError(f"{report.failed} of {workload.requests} requests failed. First: {report.first_error}")


def render(report: "LoadReport") -> str:
    workload = report.workload
    lines = [
        f"{report.model}, {min(workload.concurrency, workload.requests)} at once, seed {workload.seed}",
        "",
        f"Requests    {report.succeeded} succeeded and {report.failed} failed in {report.seconds:.2f} s",
    ]
    if report.prompt_tokens is not None:
        cached = f", {report.cached_tokens / report.succeeded:.0f} of them cached" if report.cached_tokens else ""
        lines.append(f"Prompt      {report.prompt_tokens / report.succeeded:.0f} tokens a request{cached}")
    if report.succeeded:
        chunks = f", {report.tokens_per_chunk:.2f} a chunk" if report.tokens_per_chunk else ""
        lines += [
            f"Output      {report.output_tokens / report.succeeded:.0f} tokens a request{chunks}",
            f"Throughput  {report.output_tokens_per_second:.1f} output tokens/s, "
            f"{report.requests_per_second:.2f} requests/s",
            "",
            f"{'Milliseconds':<28}{'p50':>10}{'p90':>10}{'p99':>10}",
        ]
    for label, times in (
        ("First token", report.first_token_ms),
        ("Inter-token (request mean)", report.inter_token_ms),
        ("Between chunks", report.inter_chunk_ms),
        ("Whole request", report.request_ms),
    ):
        if times:
            lines.append(f"{label:<28}" + "".join(f"{time:>10.1f}" for time in astuple(times)))
    if report.notes:
        lines += ["", *report.notes]
    return "\n".join(lines)
