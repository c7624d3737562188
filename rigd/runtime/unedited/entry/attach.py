"""Puts the patches in place as the job imports each library. No failure in here reaches the script."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rigd.runtime import job, jobfiles
from rigd.runtime.unedited import failures

if TYPE_CHECKING:
    from rigd.runtime.unedited.script import Script

# These modules work whether or not the job is observed. Each stands beside what is lost if it fails.
_SAFEGUARDS = {
    "loopback": "The job's rendezvous may listen on every interface",
    "share": "torch's allocator is not held to the job's --share",
    "steps": "The script's steps cannot be counted for tuning",
    "ownranks": "rigd cannot tell whether the script starts ranks of its own",
    "oncards": "rigd cannot tell whether the script trains on its cards",
}
_script: "Script | None" = None


def on_torch(_torch: object) -> None:
    if not (brief := job.read_brief()):
        return
    for name, consequence in _SAFEGUARDS.items():
        try:
            importlib.import_module(f"rigd.runtime.unedited.entry.{name}").attach(brief)
        except Exception as error:
            job.say_once(brief, name, f"{consequence}, since {failures.describe(error)}.")
    # This comes last, so that the safeguards' listeners are called first.
    if brief["observe"] or brief["filled_accum"] or brief["trace_folder"] or failures.changing_flags(brief):
        _contained(brief, lambda: _follow(brief))


def _follow(brief: jobfiles.Brief) -> None:
    global _script
    from rigd.runtime.sync import internals

    if missing := internals.find_missing():
        failures.give_up(brief, missing)
    else:
        from rigd.runtime.unedited.script import Script

        _script = Script(brief)


def on_fsdp(_module: object) -> None:
    if script := _script:
        _contained(script.brief, script.parts.fsdp.attach)


def on_accelerate(module: Any) -> None:
    if script := _script:
        _contained(script.brief, lambda: script.parts.accelerate.attach(module))


def on_transformers(module: Any) -> None:
    if script := _script:
        _contained(script.brief, lambda: script.parts.trainer.attach(module))


def on_lightning(module: Any) -> None:
    if script := _script:
        _contained(script.brief, lambda: script.parts.lightning.attach(module))


def _contained(brief: jobfiles.Brief, attach: Callable[[], None]) -> None:
    try:
        attach()
    except Exception as error:
        failures.give_up(brief, failures.describe(error))
