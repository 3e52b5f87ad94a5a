"""The Markdown summary of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.peers import Peer
from polystage.cluster.cli.loadgen import LoadReport, Percentiles

COLUMNS = ["At once", "Server", "Tokens/s", "Range", "First token, ms", "Inter-token, ms", "polystage is"]


@dataclass(frozen=True)
class Run:
    peer: Peer
    round: int
    report: LoadReport


def markdown(runs: Sequence[Run]) -> str:
    """Medians over rounds, fastest first. A run with failed requests did different work, so it is left out."""
    cases: dict[int, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if not run.report.failed:
            cases[run.report.workload.concurrency][run.peer.name].append(run)
    rows = [COLUMNS, ["--:", "---", *["--:"] * 5]]
    for concurrency, by_peer in sorted(cases.items()):
        ranked = sorted(by_peer.values(), key=lambda rounds: -median(_speeds(rounds)))
        ours = next((median(_speeds(rounds)) for rounds in ranked if rounds[0].peer.family == "polystage"), None)
        for rounds in ranked:
            peer, speeds = rounds[0].peer, _speeds(rounds)
            rows.append(
                [
                    str(concurrency),
                    peer.name,
                    f"{median(speeds):.1f}",
                    f"{min(speeds):.1f} to {max(speeds):.1f}",
                    _typical([run.report.first_token_ms for run in rounds]),
                    _typical([run.report.inter_token_ms for run in rounds]),
                    f"{ours / median(speeds):.2f}x" if ours and peer.family != "polystage" else "",
                ]
            )
    notes = dict.fromkeys(f"- {run.peer.name}: {note}" for run in runs for note in run.report.notes)
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes]).rstrip()


def _speeds(rounds: Sequence[Run]) -> list[float]:
    return [run.report.output_tokens_per_second for run in rounds]


def _typical(rounds: Sequence[Percentiles | None]) -> str:
    medians = [times.p50 for times in rounds if times]
    return f"{median(medians):.0f}" if medians else ""
