import pytest

from support.harness import pair_toml

MODEL = ("--params", "50M", "--step-ms", "120", "--max-accum", "200")


def test_slower_links_give_a_larger_k(start):
    rigs = [
        pair_toml("gen4 x16"),
        pair_toml("gen4 x4"),
        pair_toml("gen3 x4"),
        pair_toml("gen3 x4", "gen3 x1"),
    ]
    plans = [start(rig).json("plan", "--gpus", "all", *MODEL) for rig in rigs]
    # 200 MB in 8 buckets over half of 31.5, 7.9, 3.9 and 1.0 GB/s, against 70 ms of overlap.
    assert [plan["accum"] for plan in plans] == [1, 1, 3, 26]
    assert all(plan["efficiency"] >= 0.9 for plan in plans)
    assert "Slowest link: Gen3 x1 (1.0 GB/s), to card 1 (0000:02:00.0)." in plans[-1]["reasons"]


def test_a_shared_uplink_is_the_slowest_link_and_is_avoided(start):
    rig = start("mixed7")
    everything = rig.json("plan", "--gpus", "all", *MODEL)
    assert "the uplink to 0000:06:00.0, shared by cards 2-6" in everything["reasons"][1]
    assert everything["busbw_gb_per_s"] == pytest.approx(7.876 / 5 / 2)
    three = rig.json("plan", "--gpus", 3, *MODEL)
    assert three["gpus"] == ["0000:01:00.0", "0000:03:00.0", "0000:12:00.0"]
    assert three["accum"] < everything["accum"]
    assert rig.json("jobs")["jobs"] == []


def test_the_plan_says_what_it_rests_on(rig):
    words = rig.ctl("plan", "--gpus", 4, "--params", "350M", "--step-ms", 120, "--micro-batch", 8).stdout
    assert "SIMULATED" in words
    assert "estimated from the link rates, not measured" in words
    assert "k = 4, the most that --max-accum allows; 90% efficiency would take 35" in words
    assert "Global batch: 128 samples" in words

    rig.write("train.py", "import rigd.train")
    unknown = rig.json("plan", "train.py", "--gpus", 4)
    assert (unknown["accum"], unknown["efficiency"]) == (None, None)
    assert "--params and --step-ms" in unknown["reasons"][-1]


def test_the_plan_says_when_two_cards_are_slower_than_one(start):
    rig = start(pair_toml("gen3 x1"))
    assert "slower than one card alone" in rig.ctl("plan", "--gpus", 2, "--accum", "off", *MODEL).stdout
    assert "slower than one card alone" not in rig.ctl("plan", "--gpus", 2, *MODEL).stdout


def test_accum_is_filled_in(rig):
    echo = ("--gpus", 4, "--launcher", "none", "--", "sh", "-c", "echo k={accum} $RIGD_ACCUM_STEPS {other}")
    for options, env, k in (
        (("--accum", 5), {"RIGD_ACCUM": "2"}, 5),
        ((), {"RIGD_ACCUM": "off"}, 1),
        (("--global-batch", 96, "--micro-batch", 8), {}, 3),
        (("--params", "350M", "--step-ms", 120, "--max-accum", 64), {}, 35),
    ):
        lines = rig.ctl("run", *options, *echo, env=env).stdout.splitlines()
        assert lines[-1] == f"k={k} {k} {{other}}"
        assert f"k = {k}," in "".join(lines)
    plans = [(job["plan"]["accum"], job["plan"]["global_batch"]) for job in rig.json("jobs")["jobs"]]
    assert plans == [(5, None), (1, None), (3, 96), (35, None)]


def test_the_plan_counts_compression_memory_and_fewer_cards(start):
    rig = start(pair_toml("gen3 x1"))
    whole, halved = (rig.json("plan", "--gpus", 2, *MODEL, *more) for more in ((), ("--compress", "bf16")))
    assert (whole["accum"], halved["accum"]) == (26, 10)
    assert "will not fit" not in "".join(whole["reasons"])
    large = rig.ctl("plan", "--params", "7B", "--step-ms", 100).stdout
    assert "take 104.3 GiB on each card before any activations, and the smallest card has 24 GiB" in large
    fixed = ("plan", "--gpus", 2, *MODEL, "--micro-batch", 8, "--global-batch")
    assert "1 card would be as fast: 240 ms a step with --gpus 1" in rig.ctl(*fixed, 16).stdout
    assert "as fast" not in rig.ctl(*fixed, 1600).stdout


def test_a_model_that_is_too_large_is_predicted_sharded_or_told_what_would_fit(start):
    rig = start(pair_toml("gen3 x1"))
    fitting = ("plan", "--params", "2B", "--step-ms", 100, "--accum", 4)
    plain, fast = rig.json(*fitting, "--gpus", 2), rig.json(*fitting, "--gpus", 2, "--fast")
    said = " ".join(plain["reasons"])
    assert "they take 14.9 GiB on each of these 2 cards" in said and "a card sends 24.0 GB" in said
    assert (
        plain["step_s"] == pytest.approx(24 / plain["busbw_gb_per_s"])
        and fast["step_s"] < plain["step_s"] / 2
    )
    assert rig.json(*fitting[:-2], "--gpus", 2)["accum"] == 1  # rigd does not raise a sharded script's k.
    large = " ".join(rig.json("plan", "--gpus", 2, "--params", "7B", "--step-ms", 100)["reasons"])
    assert "it needs 6 such cards" in large and "about 2.4 billion parameters can be trained" in large
