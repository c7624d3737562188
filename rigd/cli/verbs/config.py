from pathlib import Path

import msgspec

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import print_json, say, verb_parser
from rigd.model.config import load_config

EXAMPLES = """examples:
  rigctl config check /etc/rigd/rigd.toml
  rigctl config check rigd.toml --json"""


def build_parser() -> Parser:
    parser = verb_parser("config", "Checks a configuration file, without a daemon.", EXAMPLES)
    parser.add_argument("action", choices=["check"])
    parser.add_argument("file", metavar="FILE", type=Path)
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    config = load_config(options.file)
    if options.json:
        print_json(msgspec.to_builtins(config, enc_hook=str))
        return 0
    parts = (
        f"limit {config.power.limit or 'not set'}",
        text.counted(len(config.circuits), "circuit"),
        text.counted(len(config.psus), "supply", "supplies"),
        text.counted(len(config.gpus), "card entry", "card entries"),
    )
    say(f"{options.file} is valid: {', '.join(parts)}.")
    return 0
