"""Seeded properties of the parsers: what is meant survives any spelling, and nonsense is refused in words."""

import random
from argparse import ArgumentTypeError
from types import SimpleNamespace

import pytest

from rigd.base import pcifiles, text
from rigd.cli import amounts
from rigd.errors import BadInput
from rigd.host import sysfs
from rigd.host.logparse import LogParser
from rigd.model.config import load_config
from rigd.model.values import Endpoint, LinkSpec, PowerLimit, parse_bus_id
from rigd.policy.cards import cardlist
from rigd.standalone.schedulers import expand_nodelist

ROUNDS = 300
CARDS = [
    SimpleNamespace(
        index=n,
        bus_id=f"0000:{0xA0 + n:02x}:00.0",
        uuid=f"GPU-{n:08x}-aaaa-bbbb-cccc-{n:012x}",
        name=f"étage{n}",
    )
    for n in range(32)
]
PIECES = [*"0123456789", *" ,-.:%x[]\n\0", "gen", "w", "G", "h", "GT/s", "0x", "²", "٣", "nan", "9" * 5000]


@pytest.fixture
def pick():
    return random.Random(9)


def in_any_case(pick, word):
    return pick.choice((str.lower, str.upper, str.title))(word)


def address_as_spelt(pick, bus_id):
    return in_any_case(pick, pick.choice((bus_id, "0000" + bus_id, bus_id[5:], f"PCI:{bus_id[:-2]}")))


def test_a_card_list_means_its_cards_however_each_is_named(pick):
    for _ in range(ROUNDS):
        meant = pick.sample(CARDS, pick.randint(1, 8))
        names = (
            (
                str(c.index),
                in_any_case(pick, c.uuid),
                address_as_spelt(pick, c.bus_id),
                f"E\u0301tage{c.index}",
            )
            for c in meant
        )
        assert cardlist.select(pick.choice((",", " , ")).join(map(pick.choice, names)), CARDS) == meant
        indices = sorted(card.index for card in meant)
        assert [card.index for card in cardlist.select(text.ranges(indices), CARDS)] == indices


def test_amounts_survive_their_units(pick):
    for _ in range(ROUNDS):
        number, gap = pick.randint(10, 199), pick.choice(("", " "))
        assert (
            PowerLimit.parse(f"{number}{gap}{in_any_case(pick, pick.choice(('w', 'watts')))}").watts(None)
            == number
        )
        assert PowerLimit.parse(f"{number}{gap}%").watts(300) == 3 * number
        assert (
            amounts.size_bytes(f"{number}{gap}{in_any_case(pick, pick.choice(('g', 'gb', 'gib')))}")
            == number << 30
        )
        minutes, seconds = pick.randrange(60), pick.randrange(60)
        spellings = f"{number}h{gap}{minutes}m{gap}{seconds}s", f"{number}:{minutes:02}:{seconds:02}"
        assert set(map(amounts.duration_s, spellings)) == {number * 3600 + minutes * 60 + seconds}


def test_sysfs_values_are_read_as_the_kernel_writes_them(pick):
    for _ in range(ROUNDS):
        cpus = sorted(pick.sample(range(256), pick.randint(1, 40)))
        assert sysfs.parse_cpus(text.ranges(cpus) + "\n") == tuple(cpus)
        gen = pick.randint(1, 6)
        rate = (2.5, 5, 8, 16, 32, 64)[gen - 1]
        assert pcifiles.parse_gen(pick.choice((f"{rate:.1f} GT/s PCIe", f"{rate:g} GT/s"))) == gen
        counts = [pick.randrange(10**6) for _ in range(4)]
        lines = "".join(
            f"{pick.choice(('BadTLP', 'Bad TLP '))}{n}x {count}\n" for n, count in enumerate(counts[1:])
        )
        assert pcifiles.parse_aer(f"{lines}TOTAL_ERR_COR {counts[0]}\n") == counts[0]
        assert pcifiles.parse_aer(lines) == sum(counts[1:])


def test_an_xid_is_found_after_any_prefix_and_never_inside_other_words(pick):
    for _ in range(ROUNDS):
        card, code, at = pick.choice(CARDS), pick.randint(1, 200), pick.uniform(0, 1e6)
        prefix = pick.choice(
            (
                "",
                f"4,{pick.randrange(10**6)},{at * 1e6:.0f},-;",
                f"[{at:12.6f}] ",
                "Dec 25 10:00:00 rig kernel: ",
            )
        )
        message = f"NVRM: Xid ({pick.choice(('PCI:', ''))}{card.bus_id[:-2]}): {code}, pid=1, name=x, words"
        entry = LogParser().parse(prefix + message)
        assert (entry.kind, entry.bus_id, entry.code) == ("xid", card.bus_id, code)
        assert LogParser().parse(f'{prefix}audit: name="{message}"') is None


@pytest.mark.parametrize(
    "parse",
    [
        PowerLimit.parse,
        LinkSpec.parse,
        Endpoint.parse,
        amounts.size_bytes,
        amounts.duration_s,
        amounts.job_ids,
        lambda spec: cardlist.select(spec, CARDS),
    ],
)
def test_nonsense_that_people_type_is_refused_in_rigds_own_words(pick, parse):
    refusals = []
    for _ in range(ROUNDS):
        try:
            parse("".join(pick.choices(PIECES, k=pick.randint(0, 6))))
        except (ValueError, ArgumentTypeError, BadInput) as error:
            refusals.append(str(error))
    assert refusals and not [words for words in refusals if "int(" in words or "convers" in words]


def test_nonsense_from_the_system_is_unknown_or_in_range(pick):
    for _ in range(ROUNDS):
        junk = "".join(pick.choices(PIECES, k=pick.randint(0, 6)))
        assert pcifiles.parse_gen(junk) in (None, *range(1, 7))
        assert pcifiles.parse_width(junk) in (None, *pcifiles.LINK_WIDTHS)
        assert (pcifiles.parse_aer(junk) or 0) >= 0 and (sysfs.parse_bar1_bytes(junk) or 0) >= 0
        assert sysfs.parse_acs(pick.randbytes(pick.randrange(600))) in (None, True, False)
        assert all("[" not in name or "]" not in name for name in expand_nodelist(junk))
        assert (bus_id := parse_bus_id(junk)) is None or parse_bus_id(bus_id) == bus_id


def test_a_configuration_means_the_same_however_it_is_typed(pick, tmp_path):
    spellings = [
        ("[power]", "```toml\n[power]"),
        ("limit = 240", 'limit = "240W"', 'limit = "240 watts"', "limit\u00a0= \u201c240 W\u201d"),
        ("max_temperature_c = 80", 'max_temperature_c = "80 °C"', "max_temperature_c = 80.0"),
        ('[[circuit]]\nname = "Ann\u2019s"',),
        ("volts = 120", 'volts = "120 V"', 'volts = "120"'),
        ("amps = 20", 'amps = "20a"'),
        ("derate = 0.7", 'derate = "70%"'),
        ("other_watts = 300", 'other_watts = "0.3 kW"'),
        ('gpus = ["0000:c1:00.0"]', 'gpus = ["C1:00.0"]', 'gpus = ["00000000:C1:00.0"]', 'gpus = "c1:00.0"'),
        ('[[gpu]]\nid = "0000:c1:00.0"',),
        ('expect = "gen4 x4"', 'expect = "PCIe 4.0 x4"', 'expect = "Gen4x4"'),
        ("schedulable = false", 'schedulable = "No"'),
        ("[jobs]",),
        ('scheduler = "slurm"', 'scheduler = "Slurm"'),
        ("backfill_s = 600", 'backfill_s = "10 min"', "backfill_s = 600\n```"),
    ]
    path = tmp_path / "rigd.toml"
    path.write_text("\n".join(line[0] for line in spellings), encoding="utf-8")
    meant = load_config(path)
    assert meant.circuits[0].name == "Ann\u2019s"
    assert (meant.circuits[0].budget_w, meant.jobs.backfill_s) == (1680, 600)
    for _ in range(60):
        content = "\n".join(map(pick.choice, spellings)).replace("\n", pick.choice(("\n", "\r\n", "\r")))
        path.write_bytes(content.encode(pick.choice(("utf-8", "utf-8-sig"))))
        assert load_config(path) == meant


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[power]\nlimit = 240 W", "goes in quotes"),
        ('[[psu]]\nname = ""\nwatts = 900', "psu #1.name: it is empty"),
        ('[[psu]]\nname = "a"\nwatts = 1600000', "milliwatts"),
        ('[[psu]]\nname = "a"\nwatts = "20 A"', "psu #1.watts: expected a number"),
        ('[[psu]]\nname = "a"\nwatts = 900\nheadroom = 20', '"80%"'),
        (
            "".join(f'[[psu]]\nname = "{n}"\nwatts = 900\ngpus = ["01:00.0"]\n' for n in "ab"),
            "supply a and on supply b",
        ),
    ],
)
def test_a_likely_slip_gets_its_fix(tmp_path, content, words):
    (tmp_path / "rigd.toml").write_text(content, encoding="utf-8")
    with pytest.raises(BadInput, match=words):
        load_config(tmp_path / "rigd.toml")
