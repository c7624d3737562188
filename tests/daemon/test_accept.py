"""`gpu accept` and its way back, and cards that rigd cannot reach or cap."""

import os
import re

import pytest

from support.harness import cards_toml, eventually

CIRCUITS = "".join(
    f'[[circuit]]\nname = "c{n}"\nvolts = 230\namps = 16\ngpus = ["{{{n}}}"]\n' for n in range(2)
)


def advised(finding):
    return re.search(r"`sudo rigctl (gpu accept [^`]*)`", finding["advice"])[1].split()


def checks(rig):
    return sorted((finding["check"], finding["severity"]) for finding in rig.findings())


def test_each_advice_settles_its_own_finding_and_unaccept_brings_both_back(start):
    rig = start(cards_toml(2))
    rig.configure(CIRCUITS.format(*rig.column("uuid")))
    rig.ctl("reload"), rig.sim("swap", "0,1")
    rig.reboot().sim("link", 0, "gen4 x4")
    rig.occupy(0, os.getpid())
    eventually(lambda: rig.json("topo")["gpus"][0]["links"][-1]["best_width"])
    rig.sim("link", 0, "gen4 x1")
    link = rig.blamed("link")
    cables = next(f for f in rig.findings() if f["check"] == "cabling" and f["gpus"] == link["gpus"])
    before = checks(rig)
    assert [rig.ctl(*advised(cables), input="").returncode for _ in range(2)] == [0, 0]
    assert checks(rig) == [("cabling", "warn"), ("link", "fail")]
    for words in (advised(link), ("gpu", "accept", 0)):
        refused = rig.ctl(*words, input="")
        assert (refused.returncode, link["message"] in refused.stderr) == (2, True)
    assert "gpu unaccept" in rig.ctl(*advised(link), input="y\n").stdout
    rig.ctl(*advised(link))
    assert checks(rig) == [("cabling", "warn")]
    rig.stop(), rig.start().ctl("gpu", "unaccept", 0)
    assert checks(rig) == before


def test_a_card_that_was_accepted_as_removed_can_be_missed_again(rig):
    rig.sim("missing", 3)
    words = advised(rig.reboot().blamed("missing"))
    assert rig.ctl(*words, input="").returncode == 2
    rig.ctl(*words, "--yes")
    assert (checks(rig), len(rig.column("state"))) == ([], 3)
    rig.ctl("gpu", "unaccept", *words[2:])
    assert checks(rig) == [("missing", "fail")]


def test_a_card_whose_limit_cannot_be_read_takes_jobs_with_a_warning(start):
    rig = start(cards_toml(1, extra='faults = ["mobile"]'), "[power]\nlimit = 240")
    assert (rig.column("cap")[0]["state"], rig.blamed("cap")["severity"]) == ("unenforced", "warn")
    job = rig.ended(rig.submit("true"))
    assert job["state"] == "succeeded" and "Not capped" in job["notes"][0]


def test_a_limit_that_could_be_read_before_still_keeps_jobs_off(start):
    rig = start(cards_toml(1), "[power]\nlimit = 240")
    rig.sim("mobile", 0)
    assert rig.blamed("cap")["severity"] == "fail"


@pytest.mark.parametrize("is_known_container", [True, False])
def test_cards_that_a_container_was_not_given_are_no_failures(start, is_known_container):
    cards = cards_toml(4).split("[[card]]")[1:]
    faults = ["denied", "denied", "hidden", "hidden"]
    content = "".join(
        f'[[card]]{card}faults = ["{fault}"]\n' for card, fault in zip(cards, faults, strict=True)
    )
    rig = start('faults = ["container"]\n' * is_known_container + content, "[power]\nlimit = 240")
    for finding in [] if is_known_container else rig.findings("fail"):
        rig.ctl(*advised(finding), "--yes")
    assert (checks(rig), rig.column("state")) == ([("cap", "warn")], ["idle"] * 2 + ["unmanaged"] * 2)
    assert ("container's host" in rig.blamed("cap")["message"]) == (os.geteuid() == 0)
    assert len(rig.ended(rig.submit("true", "all"))["gpus"]) == 2
