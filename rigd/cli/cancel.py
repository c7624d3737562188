from rigd.cli.attach import has_ended, until_ended, wait_for
from rigd.cli.common import ending, job_parser, note, print_json, say
from rigd.client import Client


def main(arguments: list[str]) -> int:
    description = "Sends a job SIGTERM, and SIGKILL after the grace period. Returns when its cards are free."
    options = job_parser("cancel", description).parse_args(arguments)
    client = Client(options.socket)
    client.call("POST", f"jobs/{options.id}/cancel")
    job = wait_for(client, options.id, "ended", timeout_s=2)
    if not has_ended(job):
        note(f"job {job['id']} is stopping. Ctrl-C ends the wait, not the cancelling.")
    job = until_ended(client, job)
    if options.json:
        print_json(job)
    else:
        say(ending(job) + " before it could be cancelled" * (job["state"] == "succeeded"))
    return 0
