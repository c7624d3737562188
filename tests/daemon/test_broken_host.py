"""A host on which CUDA no longer starts holds the queue, and a job on another's card is reported."""

import time

import pytest

from support import virtual_rig
from support.harness import SCRIPTS, eventually, until

NO_CUDA = "echo 'Traceback (most recent call last):'; echo 'RuntimeError: CUDA unknown error'; exit 1"


@pytest.mark.preload("torch")
def test_dead_cuda_costs_one_job_and_the_rest_run_once_it_is_back(rig):
    rig.sim("cuda-dead")
    rig.json("run", "-d", SCRIPTS / "ddp.py", "--gpus", "all")
    waiting = [rig.submit("true") for _ in range(11)]
    finding = rig.blamed("cuda")
    assert "999" in finding["message"] and "rmmod nvidia_uvm" in finding["advice"]
    assert rig.ended(rig.submit("true", "none"))["state"] == "succeeded"
    rig.stop(kill=True)
    rig.start().await_passes(1)
    assert rig.states()[:12] == ["failed"] + ["queued"] * 11 and "CUDA" in rig.job(2)["reason"]
    assert "nvidia_uvm" in rig.ctl("status").stdout
    rig.sim("clear")
    assert {rig.ended(each)["state"] for each in waiting} == {"succeeded"} and rig.findings() == []


@pytest.mark.virtual
def test_a_resume_is_followed_by_a_check_before_any_job_starts(rig):
    first, second = rig.hold("end", "all"), rig.submit("true")
    rig.sim("cuda-dead")
    virtual_rig.Clock.suspended_s += 3600
    rig.release("end", first)
    rig.blamed("cuda")
    time.sleep(60)
    assert rig.job(second)["state"] == "queued" and len(rig.events("health")) == 1
    assert rig.reboot().ended(second)["state"] == "succeeded"


@pytest.mark.virtual
@pytest.mark.parametrize(("is_dead", "failures"), [(True, 3), (False, 12)])
def test_failures_in_any_words_lead_to_a_check_and_a_typo_is_not_a_broken_host(rig, is_dead, failures):
    if is_dead:
        rig.sim("cuda-dead")
    for _ in range(12):
        rig.submit("exit 2", "all")
    time.sleep(60)
    assert (rig.states().count("failed"), bool(rig.findings())) == (failures, is_dead)


def test_a_check_that_cannot_be_made_holds_no_job(start):
    rig = start(config='[bench]\nauto = false\npython = "/bin/false"')
    first, second = rig.submit(NO_CUDA, "all"), rig.submit("true", "all")
    assert "rigctl health" in rig.ended(first)["advice"][0]
    assert (
        rig.ended(second)["state"] == "succeeded" and "could not check" in rig.events("probe")[0]["message"]
    )


def test_a_process_on_another_jobs_card_is_reported_to_both(rig, stranger):
    owner = rig.hold("end", "0,")
    intruder = rig.submit(f"sh -c 'echo $$; {until('end')}'", "2,")
    pid = int(eventually(lambda: rig.output(intruder)))
    rig.occupy(2, pid)
    rig.occupy(0, stranger.pid)
    rig.await_passes(1)
    assert rig.events("intruder") == []
    rig.occupy(0, pid)
    eventually(lambda: rig.events("intruder"))
    rig.await_passes(1)
    (event,) = rig.events("intruder")
    assert event["job_id"] == intruder and f"belongs to job {owner}" in event["message"]
    assert f"used by job {intruder}" in rig.ctl("show", owner).stdout
    assert f"card 0 (0000:01:00.0), which belongs to job {owner}" in rig.ctl("show", intruder).stdout


@pytest.mark.parametrize(
    ("gpus", "code", "seen"),
    [
        ("2,", "import torch; os.environ[NAME] = '0'", "2"),
        ("2,3", "os.environ.update({NAME: '1, 0,'})", "3,2"),
        ("1-3", "[os.environ.__setitem__(NAME, each) for each in '01']", "2"),
        ("1,3", "os.environ[NAME] = '0,1'; os.environ[NAME] = os.environ[NAME][0]", "1"),
        ("2,", "os.environ[NAME] = '-1'", "-1"),
        ("none", "os.environ[NAME] = '0'", ""),
    ],
)
def test_card_numbers_are_mapped_whenever_a_script_sets_them(rig, gpus, code, seen):
    code = f"import os; NAME = 'CUDA_VISIBLE_DEVICES'; {code}; os.system('echo \"<$' + NAME + '>\"')"
    assert (
        f"<{seen}>" in rig.ctl("run", "--gpus", gpus, "--launcher", "none", "--", "python", "-c", code).stdout
    )
