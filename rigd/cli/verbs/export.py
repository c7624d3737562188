import re
import shutil
import socket
import sys
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import note, print_json, say, verb_parser
from rigd.cli.verbs._nodecheck import unfit
from rigd.client import Client
from rigd.errors import RigError

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = "Prints another scheduler's configuration for this rig, without the cards that are sick."
EXAMPLES = """examples:
  rigctl export slurm | sudo tee /etc/slurm/gres.conf
  rigctl export htcondor | sudo tee /etc/condor/config.d/50-rigd.conf"""


def build_parser() -> Parser:
    parser = verb_parser("export", DESCRIPTION, EXAMPLES)
    parser.add_argument("scheduler", choices=("slurm", "htcondor"), type=str.lower)
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    client = Client(options.socket)
    status: records.Status = client.call("GET", "status")
    health: records.Health = client.call("GET", "health")
    left_out = {card["bus_id"]: why for card in status["gpus"] if (why := unfit(card, health["findings"]))}
    sound = [card for card in status["gpus"] if card["bus_id"] not in left_out]
    if not sound:
        raise RigError("no card is fit to be exported.", "`rigctl health` says why.")
    simulated = ", of a SIMULATED rig" if status["simulated"] else ""
    lines = [f"# From `rigctl export {options.scheduler}`{simulated}."]
    # The full stop matters: a backslash at the end of a comment would swallow the next line.
    lines += (f"# Left out: {bus_id}, {text.printable(why)}." for bus_id, why in left_out.items())
    lines += _slurm(sound) if options.scheduler == "slurm" else _htcondor(sound, status["gpus"])
    if options.json:
        content = "".join(f"{line}\n" for line in lines)
        gpus = [card["bus_id"] for card in sound]
        print_json({"simulated": status["simulated"], "gpus": gpus, "left_out": left_out, "text": content})
    else:
        say(*lines)
    return 0


def _kind(card: "records.Card") -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.model(card["model"] or "unknown").lower()).strip("_")


def _slurm(sound: "list[records.Card]") -> list[str]:
    cards = sorted(sound, key=lambda card: card["minor"] or 0)
    if any(card["index"] != place for place, card in enumerate(cards)):
        note(
            "warning: Slurm's numbers for these cards are not CUDA's. `rigctl exec` finds the right ones "
            "by the UUIDs in the comments; any other job may get another card than Slurm meant."
        )
    kinds = [_kind(card) for card in cards]
    gres = ",".join(f"gpu:{kind}:{kinds.count(kind)}" for kind in dict.fromkeys(kinds))
    return [
        f"# In slurm.conf: GresTypes=gpu, and NodeName={socket.gethostname().partition('.')[0]} Gres={gres}",
        "# Keep the UUIDs: `rigctl exec` reads them.",
        "AutoDetect=off",
        *(
            f"Name=gpu Type={_kind(card)} File=/dev/nvidia{card['minor']} # {card['uuid']} {card['bus_id']}"
            for card in cards
        ),
    ]


def _htcondor(sound: "list[records.Card]", every: "list[records.Card]") -> list[str]:
    def short(cards: "list[records.Card]") -> str:
        return ", ".join(card["uuid"][:12] for card in cards if card["uuid"])

    offline = short([card for card in every if card not in sound])
    return [
        "use feature : GPUs",
        "GPU_DISCOVERY_EXTRA = -extra",
        f"# In service: {short(sound)}",
        *([f"OFFLINE_MACHINE_RESOURCE_GPUs = {offline}"] if offline else []),
        "STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) RIGD",
        f"STARTD_CRON_RIGD_EXECUTABLE = {shutil.which('rigctl') or sys.argv[0]}",
        "STARTD_CRON_RIGD_ARGS = health --node-check htcondor",
        "STARTD_CRON_RIGD_MODE = Periodic",
        "STARTD_CRON_RIGD_PERIOD = 60s",
        "START = ($(START:True)) && (RigdHealthy =!= False)",
        "# For the parallel universe, name your submit machine here:",
        '# DedicatedScheduler = "DedicatedScheduler@submit.example.org"',
        "# STARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler",
    ]
