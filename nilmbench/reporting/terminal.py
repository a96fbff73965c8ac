"""Prints messages, tables and progress: styled on a terminal, and as plain text when piped."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

# Piped progress is printed at each of PROGRESS_STEP_COUNT steps, and as a heartbeat whose interval doubles each time.
PROGRESS_STEP_COUNT = 5
MIN_HEARTBEAT_SECONDS = 10.0
MAX_HEARTBEAT_SECONDS = 600.0
MAX_UNWRAPPED_HEADER_WIDTH = 9


def _to_plain_text(text: str, style: str = "") -> Text:
    """Return `text` without control characters, as a `Text`, so that a user's label is never parsed as markup."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text), style)


def print_message(text: str = "", style: str = "", error: bool = False) -> None:
    """Print `text` in a Rich `style`, to stderr if `error` is true and otherwise to stdout."""
    Console(stderr=error, soft_wrap=True).print(_to_plain_text(text, style))


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], numeric_mask: Sequence[bool], note: str = ""
) -> None:
    """Print a table to stdout. The columns in `numeric_mask` are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD if sys.stdout.isatty() else None, pad_edge=False, show_edge=False)
    for index, (name, is_numeric) in enumerate(zip(header, numeric_mask, strict=True)):
        # Headers wrap between words. Cells are never wrapped or truncated.
        unbreakable_texts = [*name.split(), *(row[index] for row in rows)]
        content_width = max((_to_plain_text(text).cell_len for text in unbreakable_texts), default=0)
        width = max(content_width, min(len(name), MAX_UNWRAPPED_HEADER_WIDTH))
        table.add_column(_to_plain_text(name), justify="right" if is_numeric else "left", width=width)
    for row in rows:
        table.add_row(*map(_to_plain_text, row))
    print_message(f"\n{title}", "bold")
    Console(width=10_000).print(table)
    if note:
        print_message(note, "dim")


class _ProgressDisplay(Progress):
    """A progress bar above the running trials or, if it is not live, a line for each step and heartbeat."""

    def __init__(self, console: Console, is_live: bool) -> None:
        # The base class renders during its constructor, so these are set first.
        self.stage = ""
        self.running_labels: list[str] = []
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not is_live,
            speed_estimate_period=3600,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self.task_id = self.add_task("", total=None)
        self.printed_step = -1
        self.heartbeat_seconds = MIN_HEARTBEAT_SECONDS
        self.last_print_time = time.monotonic()

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        for label in self.running_labels:
            yield Padding(Text(_to_plain_text(label).plain, "dim", no_wrap=True, overflow="ellipsis"), (0, 0, 0, 2))

    def report_progress(self, description: str, completed: float, total: float) -> None:
        stage, *self.running_labels = description.split("\n")
        if not completed and stage != self.stage:
            self.remove_task(self.task_id)
            self.task_id = self.add_task("", total=total or None)
            self.printed_step = -1
            self.advance(self.task_id, 0)  # otherwise the speed is measured from the end of the first trial
        self.stage = stage
        self.update(self.task_id, description=_to_plain_text(stage).plain, completed=completed, total=total or None)
        if self.disable:
            self._print_line(int(PROGRESS_STEP_COUNT * completed / total) if total else 0)

    def _print_line(self, step: int) -> None:
        if step > self.printed_step:
            remaining_seconds = self.tasks[0].time_remaining
            suffix = f", about {remaining_seconds:.0f} s left" if remaining_seconds else ""
            print_message(self.stage + suffix, error=True)
            self.heartbeat_seconds = MIN_HEARTBEAT_SECONDS
        elif self.running_labels and time.monotonic() - self.last_print_time > self.heartbeat_seconds:
            print_message(f"{self.stage}, running: {'; '.join(self.running_labels)}", error=True)
            self.heartbeat_seconds = min(2 * self.heartbeat_seconds, MAX_HEARTBEAT_SECONDS)
        else:
            return
        self.printed_step = step
        self.last_print_time = time.monotonic()


@contextlib.contextmanager
def show_progress(enabled: bool, live: bool = True) -> Iterator[Callable[[str, float, float], None]]:
    """Display progress on stderr.

    Args:
        enabled: If false, nothing is displayed.
        live: Whether to draw a bar on a terminal. Otherwise, and when piped, occasional lines are printed. A bar would
            overwrite a debugger's prompt.

    Yields:
        A callback of (description, completed, total). The first line of `description` is the stage, and each further
        line names a running trial.
    """
    if not enabled:
        yield lambda *args: None
        return
    console = Console(stderr=True)
    with _ProgressDisplay(console, live and console.is_terminal) as display:
        yield display.report_progress
