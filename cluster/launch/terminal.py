"""What a launch shows while it works. It goes to standard error, which leaves standard output for results."""

import time
import warnings
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.actors.protocol.state import Status

_LOGGED = 10.0  # seconds


class Terminal:
    """One live line on a terminal; a line for each step in a log."""

    def __init__(self, quiet: bool = False) -> None:
        # No markup: model names, paths and answers are shown as they are.
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._doing = ""
        self.heard = 0.0  # the time of the latest event that has been shown
        self._next_count = 0.0
        self._counted: tuple[float, int] | None = None  # when counting began, and from what
        self._noted: set[str] = set()

    def doing(self, what: str, fraction: float | None = None, detail: str = "") -> None:
        if not self.console.is_terminal:
            if what != self._doing:
                self.console.print(f"{what} ...")
        else:
            if self._bar is None:
                columns = (
                    SpinnerColumn(),
                    TextColumn("{task.description}", markup=False),
                    BarColumn(),
                    TaskProgressColumn(),
                )
                self._bar = Progress(*columns, console=self.console, transient=True, redirect_stdout=False)
                self._bar.start()
            if what != self._doing:
                for task in self._bar.task_ids:
                    self._bar.remove_task(task)
                self._bar.add_task(what, total=None if fraction is None else 1)
            self._bar.update(self._bar.task_ids[0], completed=fraction, description=detail or what)
        self._doing = what

    def counting(self, what: str, done: int, total: int) -> None:
        """Progress through many things, with its pace. A log gets a line now and then."""
        now = time.monotonic()
        began, before = self._counted = self._counted or (now, done)
        text = f"{done:,} of {total:,} {what}"
        if done > before:
            pace = (done - before) / (now - began)
            text += f", {pace:.3g} a second, {timedelta(seconds=round((total - done) / pace))} to go"
        if self.console.is_terminal:
            self.doing(what, done / total, text)
        elif now >= self._next_count:
            self._next_count = now + _LOGGED
            self.console.print(text)

    def follow(self, statuses: list["Status"]) -> bool:
        """Show how a launch is going. True once it is over; raises if no model has come of it."""
        if all(each.startup_error for each in statuses):
            raise PolystageError("\n".join(_of(each, statuses) + str(each.startup_error) for each in statuses))
        self.show_events(statuses)
        if behind := next((each for each in statuses if not each.settled), None):
            self.doing(_of(behind, statuses) + behind.model.progress.doing, behind.model.progress.fraction)
            return False
        self.done()
        for each in statuses:
            self.notes(each.model.notes)
            if each.startup_error:
                self.warn(f"{each.name} has not started. {each.startup_error}")
        return True

    def show_events(self, statuses: list["Status"], show: bool = True) -> None:
        """What has not been shown yet, or passed over."""
        events = ((when, _of(each, statuses) + text) for each in statuses for when, text in each.model.events)
        for when, text in sorted(events):
            if when > self.heard:
                self.heard = when
                if show:
                    self.console.print(f"{time.strftime('%H:%M:%S', time.localtime(when))} {text}", style="yellow")

    def aside(self, text: str) -> None:
        """Some of a model's reasoning."""
        if text:
            self.console.print(text, style="dim", end="")

    def warn(self, text: str) -> None:
        """For what even a quiet caller must hear of."""
        if self.console.quiet:
            warnings.warn(text, stacklevel=2)
        self.console.print(f"Warning: {text}", style="yellow")

    def done(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._doing = None, ""

    def notes(self, notes: list[str]) -> None:
        """Show those that have not been shown."""
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self.console.print(note, style="dim")


def _of(status: "Status", statuses: list["Status"]) -> str:
    return f"{status.name}: " * (len(statuses) > 1)
