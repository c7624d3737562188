"""What becomes of a job when the patches cannot do their work."""

from rigd.costmodel import methods
from rigd.runtime import job, jobfiles


def changing_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns the options in force that change how the script's gradients are summed or synced."""
    return [*binding_flags(brief), "--fast"] if brief["fast"] else binding_flags(brief)


def binding_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns those of them without which the job must not run. --fast asks only for what can be done."""
    compress = methods.resolve(brief["compress"], fast=False)
    given = {"--accum": brief["accumulate"], "--fix-sync": brief["fix_sync"], "--compress": compress}
    return [flag for flag, value in given.items() if value]


def give_up(brief: jobfiles.Brief, why: str, is_needed: bool = False) -> None:
    """Lets the script run on unobserved, or refuses the job if it needs the patches to train as asked."""
    if flags := " and ".join(changing_flags(brief) if is_needed else binding_flags(brief)):
        job.refuse(brief, f"{flags} cannot apply, since {why}", f"Leave out {flags}, or use another torch.")
    if brief["measure"] or is_needed:
        job.refuse(brief, f"the script cannot be measured, since {why}", "Give --accum K.")
    lost = "is not observed, and --fast does no more" if brief["fast"] else "is not observed"
    job.say_once(brief, "unobserved", f"The script runs on, but {lost}, since {why}.")


def describe(error: Exception) -> str:
    return f"rigd's hooks failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
