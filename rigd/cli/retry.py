from rigd.cli import submit
from rigd.cli.common import add_power_options, job_parser
from rigd.client import Client

DESCRIPTION = """Queues a held job again, from its start and under the same id. A job is held when the
machine went down while it ran. If its load may have been the cause, give it a lower --power or --clock."""


def main(arguments: list[str]) -> int:
    parser = job_parser("retry", DESCRIPTION)
    add_power_options(parser)
    options = parser.parse_args(arguments)
    changes = {"power": options.power, "clock_mhz": options.clock}
    return submit.detach(
        Client(options.socket).call("POST", f"jobs/{options.id}/retry", changes), options.json
    )
