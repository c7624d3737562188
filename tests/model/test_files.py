"""Configuration and rig files."""

import json

import pytest

from rigd.errors import BadInput
from rigd.model.config import load_config
from rigd.sim.rigfile import load_rig
from support.harness import BIN, ROOT, assert_refused, run

CIRCUIT = '[[circuit]]\nname = "{}"\nvolts = 120\namps = 20\ngpus = ["{}"]\n'
CARD = '[[card]]\nbus_id = "01:00.0"\nmodel = "RTX 3090"\nlink = "gen4 x4"\n'


def test_config_check_prints_the_settings_as_understood(tmp_path):
    file = tmp_path / "rigd.toml"
    content = '[power]\nlimit = "240w"\n[[gpu]]\nid = "00000000:C1:00.0"\nexpect = "PCIe 4.0 x4"\n'
    file.write_bytes(
        b"\xef\xbb\xbf" + (content + CIRCUIT.format("a", "c1:00.0")).replace("\n", "\r\n").encode()
    )
    settings = json.loads(run(BIN / "rigctl", "config", "check", file, "--json").stdout)
    assert settings["power"] == {
        "limit": "240 W",
        "job_limit": None,
        "max_temperature_c": None,
        "clock_mhz": None,
    }
    assert (settings["gpu"][0]["id"], settings["gpu"][0]["expect"]) == ("0000:c1:00.0", "gen4 x4")
    assert settings["circuit"][0]["gpus"] == ["0000:c1:00.0"]

    file.write_text("[power]\nlimt = 240\n")
    assert_refused(
        run(BIN / "rigctl", "config", "check", file), 2, str(file), "'limt'", "Did you mean 'limit'?"
    )


@pytest.mark.parametrize(
    ("watts", "price", "expected"),
    [
        ("1,600 W", "$0.12", (1600, 0.12)),
        ("1,6 kW", "0,30", (1600, 0.3)),
        ("1,600.5", "0,305 €/kWh", (1600.5, 0.305)),
        ("850,25", "IDR 1,444.70 per kWh", (850.25, 1444.7)),
    ],
)
def test_commas_and_currencies_mean_what_they_say(tmp_path, watts, price, expected):
    file = tmp_path / "rigd.toml"
    file.write_text(f'[[psu]]\nname = "a"\nwatts = "{watts}"\n[energy]\nprice_per_kwh = "{price}"\n')
    config = load_config(file)
    assert (config.psus[0].watts, config.energy.price_per_kwh) == expected


def test_the_example_configuration_fits_its_budgets():
    config = load_config(ROOT / "examples/rigd.toml")
    assert [circuit.budget_w for circuit in config.circuits] == [1920]
    assert [psu.budget_w for psu in config.psus] == [1280]
    for group in (*config.circuits, *config.psus):
        assert group.load_w(4 * config.power.limit.watts(None)) <= group.budget_w


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[power]\nlimit = 240000", "power.limit: no card draws 240000 W. If that is milliwatts, write 240."),
        ("[power]\nlimit = nan", "power.limit: nan is no power limit"),
        ("[power]\nlimit = true", "power.limit: True is no power limit"),
        ('[power]\nlimit = "240', "line 2"),
        ("[power]\nmax_temperature_c = 185", "power.max_temperature_c"),
        ("[energy]\nprice_per_kwh = -1", "energy.price_per_kwh"),
        ("[energy]\nprice_per_kwh = nan", "energy.price_per_kwh"),
        (CIRCUIT.format("a", "01:00.0") + "other_watts = 2000", "leaves nothing of circuit a"),
        (CIRCUIT.format("a", "01:00.0") + "watts = 1800", "unknown key 'watts'. Give the breaker's volts"),
        ('[energy]\nprice_per_kwh = "12¢"', "energy.price_per_kwh"),
        ('[energy]\nprice_per_kwh = "1,250"', "could be read as two. Write it in whole units"),
        (
            CIRCUIT.format("a", "01:00.0").replace("= 20", "= 200"),
            "circuit #1.amps: no socket has a breaker of",
        ),
        (CIRCUIT.format("a", "01:00.1"), 'audio function of a card. Write "0000:01:00.0"'),
        ('[[gpu]]\nid = "01:00.2"', "gpu #1.id: 0000:01:00.2 is the USB function"),
        ('[[psu]]\nname = "a"\nwatts = 1.600', "psu #1.watts: no supply gives 1.6 W"),
        (CIRCUIT.format("a", "0"), "Indices can change"),
        (CIRCUIT.format("a", "all"), "leave gpus out"),
        (CIRCUIT.format("a", "lefd") + '[[gpu]]\nid = "01:00.0"\nname = "left"', "Write 'left' if you meant"),
        (
            CIRCUIT.format("a", "Left")
            + CIRCUIT.format("b", "01:00.0")
            + '[[gpu]]\nid = "01:00.0"\nname = "left"',
            "is on circuit a and on circuit b",
        ),
        ('[[circuit]]\nname = "a"\nvolts = 120\namps = 20\nother_watts = 2000', "leaves nothing"),
        ("[powers]", "unknown key 'powers'. Did you mean 'power'?"),
        ("[[gpu]]\nid = 0", "gpu #1.id: 0 is no bus address or UUID"),
        ('[[gpu]]\nid = "01:00.0"\nname = "3"', "would not read '3' as a name"),
        ('[[gpu]]\nid = "01:00.0"\nexpect = "gen4 x5"', "gpu #1.expect"),
        ('[[gpu]]\nid = "01:00.0"\nschedulable = "maybe"', "expected true or false, got text in quotes"),
        ('[circuit]\nname = "a"', "Write [[circuit]]"),
        ('[[circuit]]\nname = "a"\nvolts = 120', "circuit #1: the key 'amps' is missing"),
        (CIRCUIT.format("a", "01:00.0") + "derate = 80", "circuit #1.derate"),
        (CIRCUIT.format("a", "01:00.0") + "derat = 1", "Did you mean 'derate'?"),
        (
            CIRCUIT.format("a", "01:00.0") + CIRCUIT.format("b", "0000:01:00.0"),
            "0000:01:00.0 is on circuit a and on circuit b",
        ),
    ],
)
def test_an_error_in_the_configuration_names_the_file_and_the_key(tmp_path, content, expected):
    file = tmp_path / "rigd.toml"
    file.write_text(content)
    with pytest.raises(BadInput) as error:
        load_config(file)
    assert str(error.value).startswith(f"{file}: ")
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "the key 'card' is missing"),
        (CARD.replace("3090", "9999"), "Choose from RTX 3060"),
        (CARD + 'behind = "hub"', "no switch is called 'hub'"),
        (CARD + "min_w = 400", "default_w is outside"),
        (CARD + 'traind = "gen1 x1"', "Did you mean 'trained'?"),
        (CARD * 2, "is given 2 times"),
        ("".join(CARD.replace("01:", f"{n + 1:02x}:") for n in range(33)), "<= 32"),
    ],
)
def test_an_error_in_a_rig_file_is_explained(tmp_path, content, expected):
    (tmp_path / "rig.toml").write_text(content)
    with pytest.raises(BadInput) as error:
        load_rig(str(tmp_path / "rig.toml"))
    assert expected in str(error.value)
