"""Terminal output that several commands share."""

import shlex
from typing import TYPE_CHECKING

from nilmbench.reporting.terminal import print_message, print_table

if TYPE_CHECKING:
    from nilmbench.reporting.elements import Table


def print_next_command(*arguments: object, **options: object) -> None:
    """Suggest the next command. Options whose value is false or None are omitted."""
    words = list(map(str, arguments))
    for name, value in options.items():
        if value:
            words += [f"--{name}", str(value)]
    print_message(f"Next: nilmbench {shlex.join(words)}")


def show_table(table: Table, title: str) -> None:
    """Print a report's table, or its summary table if it has one."""
    table = table.summary_table or table
    print_table(title, list(map(str, table.frame.columns)), table.format_cells(), table.get_numeric_mask(), table.note)
