"""Prints `rigctl gpu history`."""

import time
from typing import TYPE_CHECKING

from rigd.cli.common import label_simulated, print_table, say
from rigd.client import rows

if TYPE_CHECKING:
    from rigd.client import records


def print_pasts(answer: "records.CardPasts") -> None:
    label_simulated(answer)
    for number, past in enumerate(answer["gpus"]):
        if number:
            print()
        say(f"History of {past['title']}, and of its slot:")
        print_table(
            ("WHEN", "CARD", "WHERE", "KIND", "WHAT"),
            (
                (
                    time.strftime("%F %H:%M", time.localtime(entry["at_unix_s"])),
                    rows.whose_entry(past, entry),
                    entry["slot"],
                    entry["kind"],
                    entry["text"],
                )
                for entry in past["entries"]
            ),
        )
        has_faults = any(entry["fault"] for entry in past["entries"])
        if lines := past["conclusions"] if has_faults else ["No fault is on record."]:
            say("", *lines)
