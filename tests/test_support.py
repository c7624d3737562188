"""The harness's own promises: a fork behaves as a new Python does, and a leaked process fails its test."""

import json
import subprocess
import sys

import pytest

from support import forked, leaks
from support.harness import alive, environment, eventually

LOOKS = """
import atexit, json, os, signal, sys
atexit.register(print, "at exit")
unclosed = open("unclosed", "w")
unclosed.write("flushed")
shown = [open(f"/proc/self/{name}").read() for name in ("cmdline", "environ")]
handlers = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGPIPE)]
print(json.dumps([__name__, sys.argv, sys.path, os.getcwd(), shown, handlers, os.listdir("/proc/self/fd")]))
exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    "program", [["looks.py"], ["-m", "looks"], ["-c", LOOKS]], ids=["script", "-m", "-c"]
)
@pytest.mark.parametrize("end", ["pass", "sys.exit(3)", "sys.exit('why')", "1 / 0", "signal.raise_signal(2)"])
def test_a_fork_sees_and_ends_as_a_new_python_does(folder, program, end):
    (folder / "looks.py").write_text(LOOKS)
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("print('customized')")
    command, env = [sys.executable, *program, end], environment(PYTHONPATH=str(folder / "site"))

    def outcome(done):
        return done.returncode, done.stdout, done.stderr.splitlines()[-1:], (folder / "unclosed").read_text()

    fresh = outcome(subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True))
    assert outcome(forked.run(command, folder, env, 60)) == fresh
    assert json.loads(fresh[1].splitlines()[1])[0] == "__main__"


@pytest.mark.preload("torch")
def test_forked_ranks_have_torch_already_are_their_supervisors_children_and_draw_their_own_numbers(rig):
    source = """
        import os, sys
        was_there = "torch" in sys.modules
        import psutil, torch
        with open(os.environ["RANK"], "w") as file:
            print(was_there, "rigd.runtime.supervisor" in psutil.Process().parent().cmdline(), file=file)
            print(torch.rand(4), file=file)
    """
    assert rig.ctl("run", rig.write("ranks.py", source), "--gpus", 2).returncode == 0
    first, second = ((rig.folder / rank).read_text().splitlines() for rank in "01")
    assert first[0] == second[0] == "True True" and first[1] != second[1]


def test_a_process_that_is_left_behind_is_named_and_killed():
    with pytest.raises(AssertionError, match="sleep 171"), leaks.forbidden(patience_s=0.2):
        pid = int(subprocess.check_output("setsid sleep 171 > /dev/null & echo $!", shell=True))
    eventually(lambda: not alive(pid))
