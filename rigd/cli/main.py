"""Finds the verb and imports that one alone, which keeps the quick ones quick."""

import os
import sys

from rigd.cli import quick
from rigd.errors import EXIT_CANCELLED, BadInput, RigError
from rigd.version import VERSION

VERBS = {
    "status": "one row for each card, then circuits and running jobs",
    "top": "the dashboard",
    "ps": "every process on the cards",
    "report": "what happened last night, or in any period",
    "power": "show, set, reset or tune the power caps",
    "energy": "kWh and cost by day, month, user or job",
    "health": "findings, with advice",
    "topo": "the PCIe tree: expected, trained and measured links",
    "bench": "measure the links and all-reduce",
    "gpu": "drain, accept or identify a card, undo that, or show its history",
    "run": "run a job",
    "shell": "your shell, with cards of its own",
    "plan": "show what run would choose and why; --measure tries the script",
    "jobs": "list the queue and the latest jobs",
    "show": "one job in full",
    "logs": "a job's output",
    "wait": "wait for jobs, and exit with their code",
    "cancel": "stop jobs",
    "hold": "keep waiting jobs from starting",
    "release": "let held jobs start",
    "priority": "move waiting jobs up or down the queue",
    "retry": "run a job again",
    "exec": "launch inside an allocation of Slurm, HTCondor or Metaflow",
    "export": "print Slurm's or HTCondor's configuration for this rig",
    "events": "what happened, and why",
    "notify": "send a test through the configured commands",
    "init": "write a configuration file for this rig's cards",
    "config": "check a configuration file",
    "reload": "apply the configuration file",
    "install": "set rigd up as a systemd service, or upgrade it",
    "uninstall": "remove the service, and keep the data",
    "capture": "write this rig as a file for `rigd --sim`",
    "sim": "put a fault into a simulated rig, or clear it",
    "selftest": "try NVML, CUDA and NCCL on the real cards, for a bug report",
    "completion": "print a script with which your shell completes rigctl",
    "demo": "cap and train on a throw-away simulated rig",
}
EXIT_BROKEN_PIPE = 141


def _help() -> str:
    verbs = "".join(f"  {verb:11}{summary}\n" for verb, summary in VERBS.items())
    usage = "usage: rigctl [-H [USER@]HOST] [--socket PATH] VERB ...\n       rigctl --version"
    return f"{usage}\n\n{verbs}\n`rigctl VERB --help` shows a verb's options."


def _leading_options(arguments: list[str]) -> tuple[str | None, list[str], list[str]]:
    """Returns the host, the other options before the verb, and the rest."""
    host, before, rest = None, [], list(arguments)
    while rest and (name := rest[0].partition("=")[0]) in ("-H", "--host", "--socket"):
        word = rest.pop(0)
        value = word.partition("=")[2] if "=" in word else rest.pop(0) if rest else ""
        if name == "--socket":
            before.append(f"--socket={value}")
        else:
            host = value
    return host, before, rest


def dispatch(arguments: list[str]) -> int:
    host, before, rest = _leading_options(arguments)
    if not rest:
        print(_help(), file=sys.stderr)
        return BadInput.exit_code
    verb = rest[0]
    if host is not None:
        from rigd.cli.hosts import ssh

        return ssh.forward(host, verb, [*before, *rest])
    if verb in ("-h", "--help", "help"):
        if rest[1:] and rest[1] in VERBS:
            return dispatch([rest[1], "--help"])
        print(_help())
        return 0
    if verb == "--version":
        print(f"rigctl {VERSION}")
        return 0
    if verb == "--complete":
        from rigd.cli.verbs.completion import candidates

        print("".join(f"{word}\n" for word in candidates(rest[1:], VERBS)), end="")
        return 0
    if verb == "--agent":
        from rigd.cli.hosts import agent

        return agent.main()
    if verb not in VERBS:
        import difflib

        close = difflib.get_close_matches(verb, VERBS, n=1)
        raise BadInput(
            f"there is no verb {verb!r}.", f"Did you mean {close[0]}?" if close else "See `rigctl --help`."
        )
    import importlib

    return int(importlib.import_module(f"rigd.cli.verbs.{verb}").main([*before, *rest[1:]]))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if sys.argv[1:] == ["jobs"] and quick.jobs():
            sys.stdout.flush()
            os._exit(0)  # Python's own way out would add a tenth to its time
        code = dispatch(sys.argv[1:])
        sys.stdout.flush()
    except RigError as error:
        from rigd.base import text

        print(text.complaint("rigctl", error.cause, error.advice), file=sys.stderr)
        code = error.exit_code
    except KeyboardInterrupt:
        code = EXIT_CANCELLED
    except BrokenPipeError:
        # Python would complain about it again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = EXIT_BROKEN_PIPE
    sys.exit(code)
