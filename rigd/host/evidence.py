"""Gathers what a job's folder says about a hang or a failure."""

from collections.abc import Sequence

from rigd.host.jobfolder import JobFolder
from rigd.model.health import OomKill
from rigd.model.jobs import Job
from rigd.policy.jobs import causes, hangs
from rigd.policy.jobs.observation import Observations
from rigd.runtime import jobfiles

MOST_RANKS = 64


def of_ranks(folder: JobFolder, job: Job, observed: Observations) -> hangs.Ranks:
    """A launcher inside the job chooses its own number of ranks, which those that have reported know."""
    expected = range(job.first_rank, job.first_rank + (job.ranks or 0))
    if job.ranks == 1 and not job.hosts:
        expected = range(min(max((each.ranks for each in observed.values()), default=0), MOST_RANKS))
    return hangs.Ranks(observed, folder.stack_dumps({*observed, *expected}), expected)


def of_failure(
    folder: JobFolder, job: Job, outcome: jobfiles.Outcome | None, oom_kills: Sequence[OomKill] = ()
) -> causes.Evidence:
    processes = folder.read(jobfiles.PROCESSES, dict[int, int | None]) or {}
    return causes.Evidence(outcome, of_ranks(folder, job, folder.observations()), processes, oom_kills)
