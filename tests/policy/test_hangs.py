"""Who is blamed for a hang, in the cases that only NCCL produces."""

import msgspec
import pytest

from rigd.model.jobs import Job
from rigd.policy.jobs import hangs
from rigd.runtime.reports import Observation, Position

NOW = 1000.0


def rank(line, steps, started, unfinished=None, **fields):
    """NCCL's collectives return at once, so a rank that waits is at some later line of the script."""
    position = Position(steps, steps, {"0": started}, {"0": unfinished} if unfinished else {})
    stack = f'  File "/home/me/train.py", line {line}, in train\n    source\n'
    fields = {"is_overdue": True, "position": position, **fields}
    return Observation(2, steps, None, 1, None, NOW - 200, NOW - 1, stack, "ddp", **fields)


@pytest.mark.parametrize(
    ("ranks", "summary", "culprits", "is_uneven"),
    [
        (
            [rank(9, 6, 4120, (4113, "all_reduce")), rank(5, 6, 4112)],
            "rank 0 waits in all-reduce 4,113; rank 1 is in train (train.py:5)",
            (1,),
            False,
        ),
        ([rank(9, 6, 20), rank(5, 6, 12)], "rank 0 waits in collective 13; rank 1 is in train", (1,), False),
        (
            [rank(9, 6, 20, (13, "_all_gather_base")), rank(9, 7, 20, (13, "_all_gather_base"))],
            "ranks 0 and 1 wait in all-gather 13, in train (train.py:9)",
            (),
            False,
        ),
        (
            [rank(9, 7, 13, (13, "all_reduce")), rank(20, 6, 13, (13, "all_reduce_barrier"))],
            "rank 0 waits in all-reduce 13, in train (train.py:9); rank 1 waits in barrier 13",
            (),
            True,
        ),
        ([rank(9, 6, 12), rank(9, 6, 12)], "ranks 0 and 1 are in train (train.py:9)", (), False),
    ],
    ids=["one is late", "no flight recorder", "a dead link", "uneven data", "both sleep"],
)
def test_the_rank_that_does_not_wait_is_the_culprit(ranks, summary, culprits, is_uneven):
    stall = hangs.stall(hangs.Ranks(dict(enumerate(ranks)), {}, range(2)), NOW)
    assert (stall.summary[: len(summary)], stall.culprits, stall.is_uneven) == (summary, culprits, is_uneven)


def test_a_rank_that_has_not_joined_is_named_and_may_be_at_work():
    waiting = rank(9, 0, 0, (1, "broadcast"))
    assert hangs.stall(hangs.Ranks({1: waiting}, {}, range(2)), NOW) is None
    stall = hangs.stall(hangs.Ranks({1: waiting}, {}, range(2)), NOW + hangs.SILENT_S)
    assert stall.summary.endswith("rank 0 has not joined the process group") and not stall.is_total


def test_a_released_rank_stalls_by_its_stack_and_other_users_see_only_the_culprit():
    old = rank(9, 6, 0, is_overdue=None, position=Position())
    assert hangs.stall(hangs.Ranks({0: old}, {}), NOW)
    stall = hangs.stall(hangs.Ranks({0: rank(9, 6, 20), 1: rank(5, 6, 12)}, {}), NOW)
    job = Job(id=1, name="x", user="me", uid=1, command=None, cwd=None, submitted_unix_s=0, stall=stall)
    assert job.for_others().stall.culprits == (1,) and b"train" not in msgspec.json.encode(job.for_others())
