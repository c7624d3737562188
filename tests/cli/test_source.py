"""Which code a job ran, and arguments that a retry adds."""

import hashlib
import sys

from support.harness import assert_refused, run


def git(rig, *words):
    done = run("git", "-c", "user.name=owner", "-c", "user.email=owner@rig", *words, cwd=rig.folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_show_and_the_log_say_what_changed_between_submission_and_start(rig):
    rig.write("model.py", "size = 1")
    script = rig.write("train.py", "import model; print(model.size)")
    git(rig, "init"), git(rig, "add", "train.py", "model.py"), git(rig, "commit", "-m", "first")
    first = git(rig, "rev-parse", "HEAD")

    def run_after(edit, *command):
        job = rig.json("run", "-d", "--hold", *command)["id"]
        edit()
        rig.ctl("release", job)
        return rig.ended(job), rig.output(job), rig.ctl("show", job).stdout

    job, log, shown = run_after(lambda: rig.write("notes.txt", ""), "train.py")
    digest = hashlib.sha256(script.read_bytes()).hexdigest()
    clean = {"commit": first, "is_dirty": False, "script_sha256": digest, "changes_sha256": None}
    assert job["source_submitted"] == job["source_started"] == clean
    assert log == "1\n" and f"commit {first[:12]}, script {digest[:12]}" in shown and "changed" not in shown

    for size in (22, 333):  # The second time, the tree is dirty already.
        job, log, shown = run_after(lambda: rig.write("model.py", f"size = {size}"), "train.py")  # noqa: B023
        assert job["source_started"]["is_dirty"] and "uncommitted changes differ" in log and "differ" in shown

    def edit_and_commit():
        rig.write("train.py", "print('new')"), git(rig, "commit", "-am", "second")

    _, log, shown = run_after(edit_and_commit, "--", sys.executable, "train.py")
    assert all("the script was edited" in each and f"went from {first[:12]}" in each for each in (log, shown))


def test_a_retry_adds_arguments_once_and_keeps_them(rig):
    rig.write("train.py", "import sys; print(sys.argv[1:])")
    rig.ctl("run", "train.py", "--", "--lr", "1")
    for added in (["--", "--resume", "a b"], ["--", "--resume", "a b"], []):
        assert rig.ctl("retry", 1, *added).returncode == 0
        rig.ended(1)
        assert rig.output(1) == "['--lr', '1', '--resume', 'a b']\n"
    deaf, passing = rig.submit("true"), rig.submit('echo "$@"')
    rig.ended(deaf), rig.ended(passing)
    assert_refused(rig.ctl("retry", deaf, "--", "x"), 2, "would ignore the arguments")
    rig.ctl("retry", passing, "--", "x", "y")
    rig.ended(passing)
    assert rig.output(passing) == "x y\n"
