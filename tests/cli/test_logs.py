"""Logs are bounded, keep their start and their end, and hold the last frame of each progress bar."""

import math
import random
import time
from itertools import pairwise

import pytest

from rigd.runtime.supervisor.lines import Lines
from support.harness import eventually, until


def stored(chunks):
    lines = Lines()
    finished = b"".join(lines.feed(chunk, 0) for chunk in chunks)
    return finished + lines.settle(math.inf) + lines.open_line(math.inf)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (b"a\n\nb", b"a\n\nb"),
        (b"dos\r\nlines\r\n", b"dos\nlines\n"),
        (b"\r1%\r50%\r100%\ndone\n", b"100%\ndone\n"),
        (b"1%\r50%\r", b"50%"),
        (b"\r1%\r   \rsaved\n\r2%", b"saved\n2%"),
        (b"\ra 9%\ra 100%\n\rb 9%\rb 100%\n", b"a 100%\nb 100%\n"),
        (
            b"\router 0" + b"\n\rinner\x1b[A" * 50 + b"\n\n\rthird\x1b[A\x1b[A\router 1\nend\n",
            b"outer 1\nend\n",
        ),
    ],
)
def test_what_is_stored_does_not_depend_on_how_it_arrives(written, expected):
    generator = random.Random(1)
    for _ in range(200):
        cuts = sorted({0, len(written), *generator.choices(range(len(written)), k=generator.randrange(9))})
        assert stored(written[a:b] for a, b in pairwise(cuts)) == expected


def test_a_bar_is_live_when_attached_and_one_line_afterwards(rig):
    rig.write(
        "bars.py",
        """
        import os, sys, time
        for step in range(100_001):
            print(f"\\r{step:6} " + "#" * 100, end="")
            while step == 500 and not os.path.exists("go"):
                time.sleep(0.05)
        print("\\ndone")
        """,
    )
    with rig.spawn("run", "bars.py", "--gpus", 2) as attached:
        seen = ""
        while "   500 #" not in seen:
            seen += attached.stdout.read(1)
            assert attached.poll() is None
        rig.write("go", "")
        assert "\n100000 #" in attached.stdout.read()  # in text mode, \r reads as \n
    last = "100000 " + "#" * 100
    assert sorted(rig.output(1).splitlines()) == [last, f"[rank1]: {last}", "[rank1]: done", "done"]
    assert sum(file.stat().st_size for file in (rig.state / "jobs/1").glob("*.log*")) < 1000


def test_a_long_log_keeps_its_start_and_end_and_a_follower_is_told_of_the_gap(start):
    rig = start(config="[jobs]\nlog_limit_mib = 1")
    job = rig.submit(f"echo 0; {until('go')}; seq 2000000")
    with rig.spawn("logs", "-f", job) as follower:
        assert follower.stdout.readline() == "0\n"
        rig.write("go", "")
        rig.ended(job)  # the follower's pipe is full meanwhile, and delays nobody
        outputs = ["0\n" + follower.stdout.read(), rig.output(job), rig.ctl("logs", job, "--rank", 0).stdout]
    for output in outputs:
        pieces = [[]]
        for line in output.splitlines():
            pieces.append([]) if "left out here" in line else pieces[-1].append(int(line))
        assert (len(pieces) > 1, pieces[0][0], pieces[-1][-1]) == (True, 0, 2_000_000)
        assert len(pieces[0]) > 10_000 < len(pieces[-1])
        assert all(piece == list(range(piece[0], piece[-1] + 1)) for piece in pieces if piece)
    assert sum(file.stat().st_size for file in (rig.state / "jobs/1").glob("*.log*")) <= 2**20


def test_output_without_any_newline_is_bounded_too(start):
    rig = start(config="[jobs]\nlog_limit_mib = 16")
    job = rig.submit(
        r"printf 'h\303'; sleep 0.4; printf '\251\n'; head -c 40000000 /dev/zero | tr '\0' x; echo end"
    )
    output = rig.ctl("logs", "-f", job).stdout
    assert output.startswith("h\u00e9\nxxx") and output.endswith("xxend\n")
    eventually(lambda: rig.job(job)["exit_code"] == 0)
    assert len(rig.output(job)) <= 8 * 2**20


def log_bytes(rig):
    return sum(file.stat().st_size for file in (rig.state / "jobs/1").glob("*.log*"))


def test_an_attached_reader_gets_everything_however_slow_it_is_and_the_limit_holds(start):
    rig = start(config="[jobs]\nlog_limit_mib = 2")
    with rig.spawn("run", "--launcher", "none", "--", "seq", 2_000_000) as attached:
        eventually(lambda: log_bytes(rig) > 2**19)  # The reader takes nothing meanwhile.
        rig.await_passes(1)
        lines = []
        for _ in range(6):  # What a daemon has not passed on when it stops has to be there for the next.
            lines += [attached.stdout.readline() for _ in range(210_000)]
            time.sleep(0.2)
            rig.stop(kill=True)
            rig.start()
        lines += attached.stdout.readlines()
    assert [int(line) for line in lines if not line.startswith("rigctl: ")] == list(range(1, 2_000_001))
    assert (attached.returncode, log_bytes(rig) <= 2 * 2**20) == (0, True)


@pytest.mark.parametrize("options", [["-f"], []])
def test_a_reader_of_a_job_that_has_ended_gets_the_rest_from_the_next_daemon(rig, options):
    job = rig.ended(rig.submit("seq 300000"))["id"]
    with rig.spawn("logs", *options, job) as reader:
        lines = [reader.stdout.readline()]
        rig.stop(kill=True)
        rig.start()
        lines += reader.stdout.readlines()
    assert [int(line) for line in lines if not line.startswith("rigctl: ")] == list(range(1, 300_001))


def test_a_job_goes_on_when_its_attached_reader_has_gone(start):
    rig = start(config="[jobs]\nlog_limit_mib = 1")
    with rig.spawn("run", "--launcher", "none", "--", "seq", 2_000_000) as attached:
        while attached.stdout.readline() != "9\n":
            assert attached.poll() is None
        attached.kill()
    assert eventually(lambda: rig.job(1)["state"] == "succeeded")


def test_long_lines_from_many_ranks_stay_within_the_limit(start):
    rig = start(config="[jobs]\nlog_limit_mib = 2")
    script = (
        "for _ in 1 2 3 4 5; do head -c 900000 /dev/zero | tr '\\0' x; echo; done; head -c 900000 /dev/zero"
    )
    rig.ended(rig.submit(script, 4, launcher="ddp"))
    assert 2**20 < log_bytes(rig) <= 2 * 2**20


def test_an_attached_run_whose_output_was_dropped_does_not_exit_with_0(start):
    def has_ended_without_its_reader():
        (rig.state / "jobs/1/reader").write_text("0 0")  # The job's patience with its reader has run out.
        return rig.states() == ["succeeded"]

    rig = start(config="[jobs]\nlog_limit_mib = 1")
    with rig.spawn("run", "--launcher", "none", "--", "seq", 2_000_000) as attached:
        eventually((rig.state / "jobs/1/job.log").exists)
        eventually(has_ended_without_its_reader)
        output = attached.stdout.read()
    assert (attached.returncode, "output was dropped" in output, "2000000\n" in output) == (125, True, True)
