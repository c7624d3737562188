from rigd.cli import jobargs
from rigd.cli.common import label_simulated, print_json, say
from rigd.client import Client
from rigd.errors import BadInput

DESCRIPTION = "Shows the cards and the accumulation that `run` would choose, and why. It starts nothing."
EXAMPLES = """examples:
  rigctl plan train.py --gpus all
  rigctl plan --gpus 8 --params 350M --step-ms 120"""


def main(arguments: list[str]) -> int:
    job = jobargs.parse(jobargs.parser_for("plan", DESCRIPTION, EXAMPLES), arguments)
    if job.request["script"] is None and (job.options.params is None) != (job.options.step_ms is None):
        raise BadInput("without a script, --params and --step-ms are needed together.", "Give both.")
    forecast = Client(job.options.socket).call("POST", "plan", job.request)
    if job.options.json:
        print_json(forecast)
    else:
        label_simulated(forecast)
        say(*forecast["reasons"])
    return 0
