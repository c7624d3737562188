"""`rigctl plan --layouts`: machines that the user does not own yet."""

import argparse
import re
from dataclasses import asdict

from rigd.base import text
from rigd.base.options import Parser
from rigd.cli.common import print_json, print_table, say
from rigd.costmodel import methods, steptime, whatif
from rigd.costmodel.accum import DEFAULT_EFFICIENCY
from rigd.costmodel.batchplan import Sizing
from rigd.costmodel.whatif import Layout, Outlook, Work
from rigd.errors import BadInput
from rigd.model.readings import MAX_CARDS
from rigd.model.values import LinkSpec


def add_options(parser: Parser) -> None:
    add = parser.add_argument_group("what if (needs --params and --step-ms, and no daemon)").add_argument
    add("--layouts", metavar="BOXESxCARDS,...", type=_shapes, help="such as 1x4,4x1,128x8")
    add("--links", metavar="LINK,...", type=_links, help="of each card, such as x4,x8 (default: gen4 x4)")
    add("--networks", metavar="RATE,...", type=_rates, help="such as 10GbE,100Gb (default: 10GbE)")


def _shapes(value: str) -> list[tuple[int, int]]:
    shapes = []
    for item in value.lower().split(","):
        match = re.fullmatch(r"\s*(?:([0-9]{1,9})\s*[x*]\s*)?([0-9]{1,9})\s*", item)
        boxes, cards = (int(match[1] or 1), int(match[2])) if match else (0, 0)
        if not (1 <= cards <= MAX_CARDS and 1 <= boxes * cards <= whatif.MOST_CARDS):
            raise argparse.ArgumentTypeError(
                f"{item!r} is no layout; write boxes x cards in each, like 4x8, with up to {MAX_CARDS} in a "
                f"box and {whatif.MOST_CARDS:,} in all"
            )
        shapes.append((boxes, cards))
    return shapes


def _links(value: str) -> list[LinkSpec]:
    try:
        items = (item.strip().lower() for item in value.split(","))
        return [LinkSpec.parse(f"gen4 {item}" if item.startswith("x") else item) for item in items]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _rates(value: str) -> list[float]:
    rates = []
    for item in value.split(","):
        match = re.fullmatch(
            r"([0-9]{1,5}(?:\.[0-9]+)?)\s*([gm]?)(?:be|b|bit|bps)?(?:/s)?", item.strip().lower()
        )
        if not (match and float(match[1])) or re.search(r"B(/s)?\s*$", item):
            raise argparse.ArgumentTypeError(f"{item!r} is no rate in bits; write it like 10GbE or 100Gb")
        rates.append(float(match[1]) / (1000 if match[2] == "m" else 1))
    return rates


def compare(options: argparse.Namespace, sizing: Sizing) -> int:
    if not (options.layouts and options.params and options.step_ms):
        raise BadInput(
            "a what-if needs --layouts, --params and --step-ms.",
            "As in: rigctl plan --layouts 1x4,4x1 --params 350M --step-ms 120",
        )
    sizing.require_micro_batch()
    compress = methods.resolve(options.compress, options.fast)
    work = Work(options.params * steptime.GRADIENT_BYTES_PER_PARAM, options.step_ms / 1000, compress)
    layouts = dict.fromkeys(
        Layout(boxes, cards, link.gen, link.width, rate if boxes > 1 else None)
        for boxes, cards in options.layouts
        for link in options.links or _links("x4")
        for rate in options.networks or [10.0]
    )
    found = {layout: whatif.outlook(layout, work, sizing) for layout in layouts}
    reasons, first = _explanation(work, sizing), next(iter(found.values()))
    if options.json:
        rows = [{**asdict(layout), "cards": layout.cards, **asdict(seen)} for layout, seen in found.items()]
        keys = ("accum", "global_batch", "efficiency", "step_s", "busbw_gb_per_s")
        plan = {key: getattr(first, key) for key in keys} | {"busbw_source": "link_rates"}
        print_json({"prediction": True, "gpus": [], **plan, "reasons": reasons, "layouts": rows})
        return 0
    target = f"{sizing.efficiency or DEFAULT_EFFICIENCY:.0%}"
    header = (
        "LAYOUT",
        "LINK",
        "NETWORK",
        "SLOWEST",
        "K",
        "BATCH",
        "EFFICIENCY",
        "SPEED",
        f"BATCH FOR {target}",
    )
    say(reasons[0], "")
    print_table((*header, "PAYS UP TO"), (_row(*pair, sizing.micro_batch or 1) for pair in found.items()))
    say("", *reasons[1:])
    return 0


def _row(layout: Layout, seen: Outlook, micro_batch: int) -> tuple[str, ...]:
    return (
        f"{layout.boxes:,} x {layout.cards_each}",
        text.link(layout.link_gen, layout.link_width),
        f"{layout.network_gbit_per_s:g} Gb" if layout.network_gbit_per_s else text.UNKNOWN,
        {"pcie": "PCIe", "network": "network", None: text.UNKNOWN}[seen.slowest_hop],
        f"{seen.accum:g}",
        f"{seen.micro_batches * micro_batch:,}",
        f"{seen.efficiency:.0%}",
        f"{seen.speedup:,.1f} x",
        f"{seen.micro_batches_for_target * micro_batch:,} (k = {seen.accum_for_target:,})",
        text.counted(seen.pays_up_to_cards, "card"),
    )


def _explanation(work: Work, sizing: Sizing) -> list[str]:
    unit = "samples" if sizing.micro_batch else "micro-batches; --micro-batch gives it in samples"
    return [
        f"PREDICTION from link rates, not a measurement: {text.size(work.gradient_bytes)} of gradients, "
        f"{text.duration(work.micro_s)} a micro-batch.",
        f"A layout is boxes x cards in each. A batch is the global one, in {unit}.",
        "Speed is against one card.",
        f"It pays up to the most cards for which, at that batch, each doubling is "
        f"{whatif.WORTH_DOUBLING:g} x as fast.",
        "Beyond that only a larger batch helps, and that changes what the model learns.",
    ]
