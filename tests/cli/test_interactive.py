"""`rigctl shell` and `rigctl run -i`, on a pseudo-terminal and on pipes."""

import os
import random
import shutil
import signal
import subprocess

import pytest

from support.harness import BIN, assert_refused, eventually
from support.terminals import Terminal

ONCE = ("--launcher", "none", "--")


def all_logs(rig):
    return b"".join(
        path.read_bytes() for path in rig.state.rglob("*") if path.is_file() and "lib" not in path.parts
    )


def test_a_shell_waits_for_its_cards_shows_them_outlasts_the_daemon_and_gives_its_code(rig):
    blocker = rig.hold("go", "all")
    terminal = Terminal(rig, "shell", "--gpus", 2)
    terminal.expect("behind job 1")
    rig.release("go", blocker)
    terminal.expect("(rigd 2: cards ")
    terminal.type('echo "<$CUDA_VISIBLE_DEVICES>"; stty size; stat -Lc %a /dev/stdin\n')
    terminal.expect("<" + ",".join(card["uuid"] for card in rig.status()["gpus"] if card["job_ids"]) + ">")
    terminal.expect("24 80\r\n600")
    assert "shell" in rig.ctl("jobs").stdout
    rig.stop(kill=True)
    terminal.resize(50, 132)
    terminal.type("sh -c 'echo sleeping $((1 + 1)); exec sleep 999'\n")
    terminal.expect("sleeping 2")
    terminal.type("\x03")
    terminal.expect("(rigd 2")
    terminal.type("stty size\n")
    terminal.expect("50 132")
    rig.start()
    terminal.type("exit 7\n")
    assert (terminal.end(), rig.job(2)["exit_code"], rig.column("state")) == (7, 7, ["idle"] * 4)
    assert_refused(rig.ctl("retry", 2), 1, "needs a terminal")


def test_pdb_and_input_work_in_rank_0_and_a_password_reaches_no_file(rig):
    rig.write(
        "ask.py",
        """
        import getpass, os, signal, sys, time
        if os.environ["RANK"] == "1":
            print("the peer read", repr(sys.stdin.read()))
        else:
            name = input("name? ")
            length = len(getpass.getpass("secret? "))
            breakpoint()
            signal.signal(signal.SIGINT, signal.default_int_handler)  # pdb would take Ctrl-C for itself.
        try:
            print("done", os.environ["RANK"])
            time.sleep(999)
        finally:
            time.sleep(0.5 - 0.5 * int(os.environ["RANK"]))
            open("saved" + os.environ["RANK"], "w")
        """,
    )
    terminal = Terminal(rig, "run", "-i", "--gpus", 2, "ask.py")
    for prompt, answer in (("name? ", "ada"), ("secret? ", "hunter2"), ("(Pdb) ", "p name * 2, length")):
        terminal.expect(prompt)
        terminal.type(answer + "\n")
    terminal.expect("('adaada', 7)")
    terminal.type("c\n")
    terminal.expect("done 0")
    eventually(lambda: "done 1" in rig.output(1))
    terminal.type("\x03")
    assert (terminal.end(), rig.job(1)["state"]) == (130, "cancelled")
    assert b"[rank1]: the peer read ''\r\n" in terminal.shown
    assert len(list(rig.folder.glob("saved?"))) == 2
    assert b"adaada" in all_logs(rig) and b"hunter2" not in all_logs(rig) + terminal.shown


def test_a_pipe_passes_byte_for_byte(rig):
    content = random.Random(0).randbytes(3_000_000)
    command = [BIN / "rigctl", "run", "-i", *ONCE, "sh", "-c", "cat; exit 3"]
    done = subprocess.run(command, input=content, env=rig.env(), capture_output=True, timeout=120)
    assert (done.returncode, done.stdout == content) == (3, True)
    piped = rig.ctl("shell", input="echo $RIGD_PROMPT; exit 4", env={"SHELL": "/bin/sh"})
    assert (piped.returncode, piped.stdout.startswith("rigd 2: card ")) == (4, True)


@pytest.mark.parametrize("how", ["closed", "killed", "terminated", "cancelled"])
def test_however_a_shell_is_lost_its_cards_are_freed(start, how):
    rig = start(config="[jobs]\ncancel_grace_s = 600")
    terminal = Terminal(rig, "shell")
    terminal.expect("(rigd 1")
    terminal.type("printf '\\033[?1049h\\033[?25l%s\\n' $((6 * 7)); sleep 999\n")
    terminal.expect("\x1b[?25l42")
    if how == "closed":
        terminal.close()
    elif how == "cancelled":
        rig.ctl("cancel", 1)
    else:
        terminal.process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGTERM)
    if how in ("terminated", "cancelled"):
        assert terminal.end() == 130 and b"\x1b[?1049l" in terminal.shown and b"\x1b[?25h" in terminal.shown
    assert (rig.ended(1)["state"], rig.column("state")) == ("cancelled", ["idle"] * 4)
    terminal.process.wait(30)


def test_a_shell_whose_user_left_while_it_waited_never_runs(rig):
    blocker = rig.hold("go", "all")
    terminal = Terminal(rig, "shell")
    terminal.expect("behind job 1")
    terminal.close()
    assert (rig.ended(2)["state"], rig.job(2)["gpus"]) == ("cancelled", [])
    rig.release("go", blocker)
    terminal.process.wait(30)


def test_an_idle_shell_is_marked_and_keeps_no_small_job_off_other_cards(start):
    rig = start(config="[jobs]\nidle_s = 1")
    terminal = Terminal(rig, "shell")
    eventually(lambda: "shell; its cards have been idle for" in rig.ctl("jobs").stdout)
    big, small = rig.submit("true", "all"), rig.submit("true")
    assert rig.ended(small)["state"] == "succeeded"
    assert "job 1, a shell" in rig.job(big)["reason"] and "rigctl cancel 1" in rig.job(big)["reason"]
    rig.occupy(rig.job(1)["gpu_indices"][0], os.getpid())
    eventually(lambda: rig.job(1)["idle_s"] is None)
    terminal.type("exit\n")
    assert (terminal.end(), rig.ended(big)["state"]) == (0, "succeeded")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-i -d", "cannot go with -d"),
        ("-i --retries 1", "--retries is not for"),
        ("-i --service", "-i is not for a service"),
        ("--service --time-limit 1h", "--time-limit is not for a service"),
        ("--preemptible", "Add --service"),
    ],
)
def test_options_that_contradict_each_other_make_no_job(rig, words, cause):
    assert_refused(rig.ctl("run", *words.split(), "--", "true"), 2, cause)
    assert rig.states() == []


SAVES = """
import signal, sys, time
def save(*_):
    time.sleep(1)
    open("saved", "w")
    sys.exit()
signal.signal(signal.SIGTERM, save)
print("ready", 6 * 7)
time.sleep(999)
"""


@pytest.mark.parametrize("shell", ["bash", "dash", "fish", "tcsh", "sh -c"])
def test_a_script_under_a_cancelled_shell_gets_sigterm_and_the_time_to_save(start, shell):
    if not shutil.which(shell.split()[0]):
        pytest.skip(f"{shell} is not installed")
    rig, line = start(config="[jobs]\ncancel_grace_s = 600"), "python saves.py; touch went-on"
    rig.write("saves.py", SAVES)
    terminal = Terminal(rig, "run", "-i", *ONCE, *shell.split(), *[line] * ("-c" in shell))
    terminal.type(line + "\n")
    terminal.expect("ready 42")
    rig.ctl("cancel", 1)
    assert (terminal.end(), (rig.folder / "saved").exists(), (rig.folder / "went-on").exists()) == (
        130,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("words", "is_stored"), [("shell", False), ("shell --log", True), ("run -i -- sh", False)]
)
def test_a_shells_screen_is_stored_only_on_request(rig, words, is_stored):
    terminal = Terminal(rig, *words.split())
    terminal.type("export HF_TOKEN=hunter2; echo $((6 * 7)); exit\n")
    terminal.expect("42")
    assert (terminal.end(), b"hunter2" in all_logs(rig)) == (0, is_stored)


def test_a_reader_that_pauses_gets_every_byte_and_holds_no_card(rig):
    def start(size_bytes):
        command = [BIN / "rigctl", "run", "-i", *ONCE, "head", "-c", str(size_bytes), "/dev/zero"]
        return subprocess.Popen(command, env=rig.env(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)

    # One of these sizes ends the job while its output fills every buffer on the way.
    for size_bytes in range(200_000, 500_000, 50_000):
        with start(size_bytes) as reader:
            job = eventually(
                lambda: len(rig.states()) if "running" in rig.states() or reader.stdout.peek(1) else 0
            )
            rig.client.call("GET", f"jobs/{job}/wait", timeout_s=2)
            assert (len(reader.stdout.read()), reader.wait()) == (size_bytes, 0)
