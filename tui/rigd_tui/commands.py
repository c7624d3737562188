"""The command palette: pages, the keys of the page in view, and cards by name."""

from collections.abc import Callable, Iterable

from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.content import Content

from rigd.base import text

Command = tuple[str, Callable[[], object]]


def provider(commands: Callable[[], Iterable[Command]]) -> type[Provider]:
    """Returns a provider that shows names as plain text. Textual's own would read them as markup."""

    class Commands(Provider):
        async def discover(self) -> Hits:
            for name, run in commands():
                yield DiscoveryHit(Content(shown := text.printable(name)), run, shown)

        async def search(self, query: str) -> Hits:
            matcher = self.matcher(query)
            for name, run in commands():
                if score := matcher.match(shown := text.printable(name)):
                    yield Hit(score, Content(shown), run, shown)

    return Commands
