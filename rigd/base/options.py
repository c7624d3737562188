"""argparse, with errors that are as short as rigd's others."""

import argparse
from typing import NoReturn

from rigd.errors import BadInput


class Parser(argparse.ArgumentParser):
    def __init__(
        self, program: str, description: str, examples: str | None = None, usage: str | None = None
    ) -> None:
        super().__init__(
            prog=program,
            usage=usage,
            description=description,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would break when an option is added
        )

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}.", f"See `{self.prog} --help`.")


def split_at_dashes(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns the words before the first --, and those after it."""
    place = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:place], arguments[place + 1 :]
