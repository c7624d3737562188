import signal
import sys
from typing import TYPE_CHECKING

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import note, print_json
from rigd.cli.jobs import attach, jobargs, submit
from rigd.client import Client
from rigd.errors import EXIT_CANCELLED, EXIT_NOT_RUN

if TYPE_CHECKING:
    from rigd.client import records

DESCRIPTION = """Queues a job and shows its output until it ends; the exit code is the job's.
Ctrl-C interrupts the script, as under torchrun, and cancels the job.
Closing the terminal leaves it running."""
EXAMPLES = """examples:
  rigctl run train.py --gpus all
  rigctl run train.py --gpus all --fast
  rigctl run train.py --gpus 4 --accum 8 -- --lr 3e-4
  rigctl run --gpus 8 -- torchrun --nproc-per-node 8 train.py
  rigctl run finetune.py --gpus 0-7 -- --accumulation {accum}
  rigctl run train.py --gpus all --power 200 --clock 1500
  rigctl run -d train.py --share 6G --time-limit 2h --sweep lr=1e-3,3e-4 -- --lr {lr}
  rigctl run train.py --hosts rig1,rig2 --gpus all --tensorboard runs
  rigctl run -i train.py
  rigctl run -d --service --preemptible --gpus 3, -- llama-server -m model.gguf
  rigctl run -d eval.py --after 12 --retries 2
  rigctl run -d train.py --at 22:00 --on-stall fail --retries 2
  rigctl run -d tokenize_data.py --gpus none
  rigctl run -d --gpus 1 -- sh -c 'make eval'"""


def build_parser() -> Parser:
    return jobargs.parser_for("run", DESCRIPTION, EXAMPLES)


def main(arguments: list[str], ctrl_c_reaches_job: bool = True) -> int:
    parser = build_parser()
    if (options := jobargs.own_options(parser, arguments)).hosts is not None:
        from rigd.cli.hosts import leader, riggroup

        with riggroup.assemble(options.hosts, options.interface, arguments) as group:
            return leader.run(group, options.detach, options.json)
    asked = jobargs.parse(parser, arguments)
    client = Client(asked.options.socket)
    if asked.options.interactive:
        from rigd.cli.jobs import terminal

        return _conclude(
            terminal.follow(client, submit.submit(client, asked, terminal.INTERRUPTS)), arguments, False
        )
    if not (asked.options.detach or asked.request["sweep"]):
        asked.request["attached"] = True
    job = submit.submit(client, asked, {signal.SIGINT})
    if asked.options.detach:
        return submit.detach(job, job["ids"], asked.options.json)
    if len(job["ids"]) > 1:
        return _follow_sweep(client, job["ids"], asked.options.json)
    return _follow(client, job, arguments, asked.options.json, ctrl_c_reaches_job)


def _follow_sweep(client: Client, job_ids: list[int], as_json: bool) -> int:
    from rigd.cli.verbs import cancel, wait  # A single job starts sooner without these.

    note(f"the sweep is {text.numbered('job', job_ids)}; `rigctl logs ID` shows the output of each")
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        return wait.wait(client, job_ids, as_json)
    except KeyboardInterrupt:
        cancel.cancel(client, job_ids, as_json, ctrl_c=True)
        return EXIT_CANCELLED


def _follow(
    client: Client, job: "records.JobAnswer", arguments: list[str], as_json: bool, ctrl_c_reaches_job: bool
) -> int:
    if not (watched := submit.watch(client, job, sys.stderr if as_json else sys.stdout, ctrl_c_reaches_job)):
        return EXIT_CANCELLED
    job, has_gap = watched
    code = _conclude(job, arguments, as_json)
    if has_gap and not code:
        note(f"job {job['id']} succeeded, but output was dropped before it was read. A line marks the gap.")
        return EXIT_NOT_RUN
    return code


def _conclude(job: "records.JobAnswer", arguments: list[str], as_json: bool) -> int:
    submit.note_ending(job, "run", arguments)
    if as_json:
        print_json(job)
    return attach.exit_code(job)
