from rigd.cli.attach import until_ended
from rigd.cli.common import ending, job_parser, note, print_json, say
from rigd.client import Client


def main(arguments: list[str]) -> int:
    options = job_parser("wait", "Waits for a job to end, and exits with its code.").parse_args(arguments)
    client = Client(options.socket)
    job = client.call("GET", f"jobs/{options.id}")
    if job["state"] == "held":
        note(ending(job))
    job = until_ended(client, job)
    if options.json:
        print_json(job)
    else:
        say(ending(job))
    return int(job["exit_code"])
