"""A progress bar on standard error, for downloading and decoding."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from minidnn.util.text import printable


@contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the work done and its total. Off a terminal, only the title is written."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        if shown:
            print(printable(title), file=sys.stderr)
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(printable(title)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
