"""Finds the verb and imports that one alone, which keeps the quick ones quick."""

import importlib
import os
import sys

from rigd import text
from rigd.errors import EXIT_CANCELLED, BadInput, RigError

VERBS = {
    "status": "one row for each card, then circuits and running jobs",
    "top": "the dashboard",
    "power": "show, set, reset or tune the power caps; energy by day",
    "health": "findings, with advice",
    "topo": "the PCIe tree: expected, trained and measured links",
    "bench": "measure the links and all-reduce",
    "gpu": "drain, undrain, accept or identify a card",
    "run": "run a job",
    "plan": "show what run would choose and why, starting nothing",
    "jobs": "list the queue and the latest jobs",
    "show": "one job in full",
    "logs": "a job's output",
    "wait": "wait for jobs, and exit with their code",
    "cancel": "stop jobs",
    "hold": "keep waiting jobs from starting",
    "release": "let held jobs start",
    "priority": "move waiting jobs up or down the queue",
    "retry": "run a job again",
    "events": "what happened, and why",
    "init": "write a configuration file for this rig's cards",
    "config": "check a configuration file",
    "reload": "apply the configuration file",
    "install": "set rigd up as a systemd service, or upgrade it",
    "uninstall": "remove the service, and keep the data",
    "capture": "write this rig as a file for `rigd --sim`",
    "sim": "put a fault into a simulated rig, or clear it",
    "demo": "cap and train on a throw-away simulated rig",
}
EXIT_BROKEN_PIPE = 141


def _help() -> str:
    verbs = "".join(f"  {verb:11}{summary}\n" for verb, summary in VERBS.items())
    return f"usage: rigctl [--socket PATH] VERB ...\n\n{verbs}\n`rigctl VERB --help` shows a verb's options."


def dispatch(arguments: list[str]) -> int:
    place = 0  # of the verb: --socket may stand before it
    if arguments and arguments[0].partition("=")[0] == "--socket":
        place = 1 if "=" in arguments[0] else 2
    if len(arguments) <= place:
        print(_help(), file=sys.stderr)
        return BadInput.exit_code
    verb = arguments[place]
    if verb in ("-h", "--help", "help"):
        print(_help())
        return 0
    if verb not in VERBS:
        import difflib

        close = difflib.get_close_matches(verb, VERBS, n=1)
        raise BadInput(
            f"there is no verb {verb!r}.", f"Did you mean {close[0]}?" if close else "See `rigctl --help`."
        )
    return int(importlib.import_module(f"rigd.cli.{verb}").main(arguments[:place] + arguments[place + 1 :]))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        code = dispatch(sys.argv[1:])
        sys.stdout.flush()
    except RigError as error:
        print(text.complaint("rigctl", error.cause, error.advice), file=sys.stderr)
        code = error.exit_code
    except KeyboardInterrupt:
        code = EXIT_CANCELLED
    except BrokenPipeError:
        # Python would complain about it again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = EXIT_BROKEN_PIPE
    sys.exit(code)
