"""Writes a configuration that names this rig's cards, and changes no setting until it is edited."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rigd.base import paths, text
from rigd.base.options import Parser
from rigd.cli.common import say, socket_parser
from rigd.client import Client
from rigd.errors import BadInput, Forbidden, NoDaemon, RigError

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Writes a commented configuration for the cards that the daemon has, or without a daemon for
those that NVIDIA's driver lists. Every limit in it is commented out. It replaces no file."""
DRIVER_CARDS = Path("/proc/driver/nvidia/gpus")

TEMPLATE = """\
# rigd's configuration. Take the # off what you want, then run `sudo rigctl reload`.
# As it stands, it changes no card's settings.

[power]
# limit = {limit:<14} # watts for each card, or a share of its default such as "55%"
# max_temperature_c = 80 # above this, a card's cap is lowered

[energy]
# price_per_kwh = 0.30
# currency = "EUR"

# One for each breaker, with the cards that draw from it. Its budget is volts * amps * derate.
# The only circuit may leave out gpus, and then has every card. gpus also takes the names given below.
# [[circuit]]
# name = "garage"
# volts = 120
# amps = 20
# derate = 0.8
# other_watts = 300      # all else on it, such as the host
# gpus = [{card_ids}]

# One for each power supply, with the cards that it feeds.
# [[psu]]
# name = "left"
# watts = 1600
# headroom = 0.2
# gpus = [{supplied_ids}]

# Quiet hours. A schedule also takes limit, price_per_kwh and start_jobs.
# [[schedule]]
# from = "22:00"
# to = "07:00"
# fan_max = "50%"

[jobs]
# cancel_grace_s = 30    # from SIGTERM to SIGKILL: the time to save a checkpoint
# log_limit_mib = 64     # for each job
# keep_ended = 10000     # older jobs are forgotten, with their logs

# One for each card. It also takes the keys limit, expect (its link) and schedulable.
"""
USUAL_LIMIT_W = 240
CARDS_ON_EXAMPLE_SUPPLY = 3  # The lowest limits of any three consumer cards fit on it.
EXAMPLES = """examples:
  rigctl init
  rigctl init rigd.toml"""


class CardEntry(NamedTuple):
    """What the file says of one card. The driver's list has only the first three fields."""

    bus_id: str
    uuid: str | None
    model: str | None
    slot: str | None = None
    min_limit_w: float | None = None
    max_limit_w: float | None = None
    default_limit_w: float | None = None
    expected_gen: int | None = None
    expected_width: int | None = None


def build_parser() -> Parser:
    parser = socket_parser("init", DESCRIPTION, EXAMPLES)
    parser.add_argument(
        "file", metavar="FILE", nargs="?", help="- prints it (default: the daemon's own file)"
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    try:
        status: records.Status = Client(options.socket).call("GET", "status")
        cards, default_file, simulated = _from_daemon(status), status["config_file"], status["simulated"]
        count = len(status["gpus"])
    except NoDaemon:
        cards, default_file, simulated = from_driver(DRIVER_CARDS), str(paths.config_file()), False
        if not (count := len(cards)):
            raise
    if options.file == "-":
        print(content(cards), end="")
        return 0
    path = Path(options.file or default_file)
    real_files = map(os.path.realpath, (paths.SYSTEM_CONFIG, paths.config_file()))
    if simulated and os.path.realpath(path) in real_files:
        raise BadInput(
            f"this rig is simulated, and {path} is the configuration of the real one.",
            "Give another file, and start the simulated daemon with --config FILE.",
        )
    _create(path, content(cards))
    say(f"Wrote {path} for {text.counted(count, 'card')}. Edit it, then run `sudo rigctl reload`.")
    return 0


def _from_daemon(status: "records.Status") -> list[CardEntry]:
    return [
        CardEntry(
            card["bus_id"],
            card["uuid"],
            card["model"],
            card["slot"],
            card["min_limit_w"],
            card["max_limit_w"],
            card["default_limit_w"],
            card["link"]["expected_gen"],
            card["link"]["expected_width"],
        )
        for card in status["gpus"]
        if card["state"] not in ("missing", "unmanaged")
    ]


def from_driver(folder: Path) -> list[CardEntry]:
    cards = []
    for information in sorted(folder.glob("*/information")):
        facts = {}
        with suppress(OSError):
            lines = (line.partition(":") for line in information.read_text(errors="replace").splitlines())
            facts = {key: value.strip() for key, _, value in lines}
        uuid = facts.get("GPU UUID", "?")  # It has question marks until the driver has started the card.
        cards.append(
            CardEntry(information.parent.name.lower(), None if "?" in uuid else uuid, facts.get("Model"))
        )
    return cards


def content(cards: list[CardEntry]) -> str:
    """Every line that looks like a setting has to be safe to uncomment, since owners uncomment them all."""
    raises_none = all((card.default_limit_w or 0) >= USUAL_LIMIT_W for card in cards)
    tables = TEMPLATE.format(
        limit=USUAL_LIMIT_W if raises_none else '"70%"',
        card_ids=_listed(cards),
        supplied_ids=_listed(cards[:CARDS_ON_EXAMPLE_SUPPLY]),
    )
    return tables + "".join(_card(*numbered) for numbered in enumerate(cards))


def _listed(cards: list[CardEntry]) -> str:
    lines = (text.printable(f'#     "{_id(card)}", # {_describe(card)}') for card in cards)
    return "".join(f"\n{line}" for line in lines) + "\n# "


def _id(card: CardEntry) -> str:
    """Prefers the UUID, since a card's address can shift when a drive or another card is added."""
    return card.uuid or card.bus_id


def _describe(card: CardEntry) -> str:
    return f"{text.model(card.model or 'unknown model')} at {card.bus_id}"


def _card(number: int, card: CardEntry) -> str:
    about = [_describe(card)]
    if card.slot:
        about.append(f"slot {card.slot}")
    if card.min_limit_w and card.max_limit_w:
        default = text.figure(card.default_limit_w, " W")
        about.append(f"limits from {card.min_limit_w:g} to {card.max_limit_w:g} W, {default} by default")
    if card.expected_width:
        about.append(f"link {text.link(card.expected_gen, card.expected_width)}")
    lines = (
        f"# {', '.join(about)}",
        "[[gpu]]",
        f'id = "{_id(card)}"',
        f'# name = "riser{number}"',
    )
    return "\n" + "".join(text.printable(line) + "\n" for line in lines)


def _create(path: Path, content: str) -> None:
    if os.path.lexists(path):
        raise BadInput(f"{path} exists already.", "Give another file, or - to print it.")
    try:
        os.umask(0o022)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            file.write(content)
    except PermissionError:
        raise Forbidden(f"you may not write {path}.", "Run it with sudo, or give another file.") from None
    except OSError as error:
        raise RigError(f"cannot write {path}: {error.strerror}.", "Give another file.") from None
