"""What becomes of a job when the patches cannot do their work."""

from rigd.runtime import jobfiles
from rigd.runtime.ddp import job


def changing_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns the options in force that change how the script's gradients are summed or synced."""
    given = {"--accum": brief["accumulate"], "--fix-sync": brief["fix_sync"], "--compress": brief["compress"]}
    return [flag for flag, value in given.items() if value]


def give_up(brief: jobfiles.Brief, why: str) -> None:
    """Lets the script run on unobserved, or refuses the job if it needs the patches to train as asked."""
    if flags := " and ".join(changing_flags(brief)):
        job.refuse(brief, f"{flags} cannot apply, since {why}", f"Leave out {flags}, or use another torch.")
    if brief["measuring"]:
        job.refuse(brief, f"{{accum}} cannot be sized, since {why}", "Give --accum K.")
    job.say_once(brief, "unobserved", f"The script runs on, but is not observed, since {why}.")


def describe(error: Exception) -> str:
    return f"rigd's hooks failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
