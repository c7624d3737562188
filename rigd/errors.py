"""Errors meant for people: a cause, the next step, and the exit code that goes with them."""


class RigError(Exception):
    """An operation failed."""

    exit_code = 1

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.advice = advice


class Forbidden(RigError):
    """The caller may not do this."""


class TooMany(RigError):
    """The caller has reached a limit on requests."""


class BadInput(RigError):
    exit_code = 2


class NotFound(BadInput):
    pass


class NoDaemon(RigError):
    exit_code = 3


class HungUp(NoDaemon):
    """The daemon went away in the middle of a request, which it may have carried out."""


EXIT_TIMED_OUT = 124
EXIT_NOT_RUN = 125  # rigd could not run the job, or lost it.
EXIT_CANCELLED = 130
