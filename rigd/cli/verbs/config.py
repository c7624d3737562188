import sys
from pathlib import Path

import msgspec

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import note, print_json, say, verb_parser
from rigd.cli.verbs import _settings, init
from rigd.client import Client
from rigd.errors import RigError
from rigd.model.config import Config, load_config

EXAMPLES = """examples:
  rigctl config check /etc/rigd/rigd.toml
  rigctl config check rigd.toml --json"""


def build_parser() -> Parser:
    parser = verb_parser(
        "config", "Checks a configuration file, and says what it means. It needs no daemon.", EXAMPLES
    )
    parser.add_argument("action", choices=["check"])
    parser.add_argument("file", metavar="FILE", type=Path)
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    config = load_config(options.file)
    if options.json:
        print_json(msgspec.to_builtins(config, enc_hook=str))
    else:
        _print_summary(options.file, config)
    sys.stdout.flush()
    bars_cards = not all(gpu.schedulable for gpu in config.gpus)
    for line in _settings.warnings(config, _rig_cards(options.socket) if bars_cards else []):
        note(f"warning: {line}")
    return 0


def _rig_cards(socket: str | None) -> _settings.CardIds:
    try:
        return [(card["bus_id"], card["uuid"]) for card in Client(socket).call("GET", "status")["gpus"]]
    except RigError:
        return [(card.bus_id, card.uuid) for card in init.from_driver(init.DRIVER_CARDS)]


def _print_summary(file: Path, config: Config) -> None:
    parts = (
        f"limit {config.power.limit or 'not set'}",
        text.counted(len(config.circuits), "circuit"),
        text.counted(len(config.psus), "supply", "supplies"),
        text.counted(len(config.gpus), "card entry", "card entries"),
    )
    say(f"{file} is valid: {', '.join(parts)}.", *(f"  {line}" for line in _settings.describe(config)))
