"""What becomes of a job when the patches cannot do their work."""

from rigd.costmodel import methods
from rigd.runtime import job, jobfiles
from rigd.runtime.unedited import process


def has_fixed_accum(brief: jobfiles.Brief) -> bool:
    return bool(brief["accumulate"] and {"accum", "global_batch"} & brief["sizing"].keys())


def exact_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns the options that ask for a certain arithmetic. A job that cannot have it is stopped."""
    is_named = brief["compress"] in methods.SENT_BYTES
    given = {"--accum": has_fixed_accum(brief), "--fix-sync": brief["fix_sync"], "--compress": is_named}
    return [flag for flag, is_given in given.items() if is_given]


def optional_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns the options that do only what is safe, and turn themselves off otherwise."""
    given = {
        "--accum auto": brief["accumulate"] and not has_fixed_accum(brief),
        "--compress auto": brief["compress"] == methods.AUTO and not brief["fast"],
        "--fast": brief["fast"],
    }
    return [flag for flag, is_given in given.items() if is_given]


def changing_flags(brief: jobfiles.Brief) -> list[str]:
    """Returns all options in force that change how the script's gradients are summed or synced."""
    return [*exact_flags(brief), *optional_flags(brief)]


def give_up(brief: jobfiles.Brief, why: str, others_would_wait: bool = False) -> None:
    """Lets the script run on unobserved, or refuses the job if it needs the patches to train as asked."""
    if flags := " and ".join(changing_flags(brief) if others_would_wait else exact_flags(brief)):
        job.refuse(brief, f"{flags} cannot apply, since {why}", f"Leave out {flags}, or use another torch.")
    if brief["measure"] or others_would_wait:
        job.refuse(brief, f"the script cannot be measured, since {why}", "Give --accum K.")
    without = f" and without {flags}" if (flags := " and ".join(optional_flags(brief))) else ""
    job.say_once(brief, "unobserved", f"The script runs on, not observed{without}, since {why}.")


def describe(error: Exception) -> str:
    message = " ".join(str(error).split())[:200]
    return process.with_location(f"rigd's hooks failed with {type(error).__name__}: {message}")
