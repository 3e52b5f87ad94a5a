"""What a launch shows while it works. It goes to standard error, which leaves standard output for results."""

import time
import warnings
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.cluster.service import Status


class Terminal:
    """One live line on a terminal; a line for each step in a log."""

    def __init__(self, quiet: bool = False) -> None:
        # No markup: model names, paths and answers are shown as they are.
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._doing = ""
        self._heard = 0.0
        self._noted: set[str] = set()

    def doing(self, what: str, fraction: float | None = None) -> None:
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
            self._bar.update(self._bar.task_ids[0], completed=fraction)
        self._doing = what

    def follow(self, status: "Status") -> bool:
        """Show how a launch is going. True once it is ready; raises if it will not be."""
        if status.obstacle:
            raise PolystageError(status.obstacle)
        self.news(status.news)
        if status.state != "ready":
            self.doing(status.progress.doing, status.progress.fraction)
            return False
        self.done()
        self.notes(status.notes)
        return True

    def news(self, news: list[tuple[float, str]]) -> None:
        for when, text in news:
            if when > self._heard:
                self._heard = when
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
