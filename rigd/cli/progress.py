"""A progress bar on a terminal, and elsewhere a line for each change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rigd.base import text
from rigd.cli.common import note


@contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields a function that takes what is being done, and the steps done and in all."""
    console, said = Console(stderr=True), ""
    columns = (
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)

        def show(doing: str, done: int, total: int | None) -> None:
            nonlocal said
            bar.update(task, description=text.printable(doing), completed=done, total=total)
            if doing != said and not console.is_terminal:
                note(said := doing)

        yield show
