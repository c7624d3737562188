from rigd.cli.install import service
from rigd.cli.verbs.install import changing, parser_for, say

DESCRIPTION = "Stops and removes the service. The configuration, the jobs and their logs stay."
EXAMPLES = """examples:
  sudo rigctl uninstall"""


def main(arguments: list[str]) -> int:
    options = parser_for("uninstall", DESCRIPTION, EXAMPLES).parse_args(arguments)
    with changing(options.root, "uninstall"):
        service.uninstall(options.root.resolve(), say)
    return 0
