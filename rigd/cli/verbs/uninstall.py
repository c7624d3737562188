from rigd.base.options import Parser
from rigd.cli.install import service
from rigd.cli.verbs.install import changing, parser_for, say

DESCRIPTION = "Stops and removes the service. The configuration, the jobs and their logs stay."
EXAMPLES = """examples:
  sudo rigctl uninstall"""


def build_parser() -> Parser:
    return parser_for("uninstall", DESCRIPTION, EXAMPLES)


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    with changing(options.root, "uninstall"):
        service.uninstall(options.root.resolve(), say)
    return 0
