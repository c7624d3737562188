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


class BadInput(RigError):
    exit_code = 2


class NotFound(BadInput):
    pass


class NoDaemon(RigError):
    exit_code = 3


EXIT_NOT_RUN = 125  # rigd could not run the job, or lost it
EXIT_CANCELLED = 130
