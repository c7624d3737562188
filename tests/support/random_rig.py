"""A random rig as it really is: its cards, where their cables go, and how its owner moves them."""

import random
from dataclasses import dataclass

import msgspec

from rigd.model.config import Config
from rigd.model.readings import MAX_CARDS
from rigd.model.tomlfile import parse_value
from support.virtual_rig import Card

# The lowest, the default and the highest limit of each board.
BOARDS = (
    (100, 170, 190),
    (100, 350, 350),
    (100, 350, 480),
    (150, 450, 450),
    (400, 575, 575),
    (116.5, 250, 300),
)
MOST_ROOM_W = 7000
VOLTS = 240
SLACK_W = 1e-3


@dataclass(eq=False)
class Group:
    """A circuit or a supply."""

    rig: "RandomRig"
    kind: str
    plugged: list[Card]
    room_w: float
    other_w: float

    @property
    def cards(self) -> list[Card]:
        return [card for card in self.plugged if card not in self.rig.unseen]

    @property
    def suspected(self) -> list[Card]:
        """Returns its cards, and those that rigd cannot know to be elsewhere."""
        return list({*self.cards, *self.rig.suspects})

    @property
    def floors_fit(self) -> bool:
        return sum(card.floor_w for card in self.suspected) <= self.room_w + SLACK_W

    def load_w(self, resting_at_idle: bool) -> float:
        return sum(card.idle_w if resting_at_idle and not card.busy else card.limit_w for card in self.cards)


class RandomRig:
    def __init__(self, generator: random.Random) -> None:
        self._pick = pick = generator
        self._boards = pick.sample(BOARDS, pick.randint(1, 3))
        self._has_ports = pick.random() < 0.8
        self._last_port = 7
        self.cards: list[Card] = []
        self.groups: list[Group] = []
        self.unseen: set[Card] = set()  # These are new, and have not yet answered any daemon.
        for _ in range(pick.randint(2, 8) if pick.random() < 0.95 else pick.randint(9, MAX_CARDS)):
            self._new_card()
        for kind in ("circuit", "psu"):
            homes = [pick.randrange(2 + len(self.cards) // 4) for _ in self.cards]  # 0 is none.
            if kind == "circuit" and pick.random() < 0.8:
                homes = [home + 1 for home in homes]
            for home in sorted(set(homes) - {0}):
                self._new_group(
                    kind, [card for card, its in zip(self.cards, homes, strict=True) if its == home]
                )
        self.unlisted = set(self._on_no_circuit())  # The configuration has these on no circuit.
        self.suspects = set(self.unlisted)
        self._limit = pick.choice((150, 240, 300, "55%")) if pick.random() < 0.5 else None

    def _new_card(self) -> Card:
        floor_w, default_w, max_w = self._pick.choice(self._boards)
        limit_w = self._pick.choice((default_w, default_w, floor_w, max_w))
        card = Card(len(self.cards), floor_w, default_w, max_w, self._pick.randint(6, 40), limit_w)
        self._put_in_new_slot(card)
        self.cards.append(card)
        return card

    def _put_in_new_slot(self, card: Card) -> None:
        self._last_port += 1
        card.bus = 1 + max((other.bus for other in self.cards), default=0)
        card.port = self._last_port if self._has_ports else None

    def _new_group(self, kind: str, cards: list[Card]) -> None:
        pick = self._pick
        floors_w, defaults_w = sum(card.floor_w for card in cards), sum(card.default_w for card in cards)
        tight = pick.random() < 0.2
        room_w = floors_w * pick.uniform(0.41, 1) if tight else pick.uniform(floors_w, defaults_w * 1.1)
        self.groups.append(Group(self, kind, cards, min(room_w, MOST_ROOM_W), pick.choice((0, 0, 300))))

    def _of_kind(self, kind: str) -> list[Group]:
        return [group for group in self.groups if group.kind == kind]

    def _on_no_circuit(self) -> list[Card]:
        circuits = self._of_kind("circuit")
        return [
            card for card in self.cards if circuits and not any(card in each.plugged for each in circuits)
        ]

    def config(self, by_uuid: bool) -> Config:
        """Returns what is true now, with each card by its UUID, or else by its UUID, address or name."""
        pick = self._pick
        names = {card: f"riser{card.number}" for card in self.cards if not by_uuid and pick.random() < 0.3}
        document: dict[str, object] = {"bench": {"auto": False}, "power": {"limit": self._limit}}
        document["gpu"] = [{"id": pick.choice((c.bus_id, c.uuid)), "name": name} for c, name in names.items()]
        for kind in ("circuit", "psu"):
            document[kind] = [
                {
                    "name": str(number),
                    "other_watts": group.other_w,
                    "gpus": [
                        card.uuid if by_uuid else names.get(card) or pick.choice((card.bus_id, card.uuid))
                        for card in group.plugged
                    ],
                    **(
                        {"watts": (group.room_w + group.other_w) / 0.8}
                        if kind == "psu"
                        else {"volts": VOLTS, "amps": (group.room_w / 0.9 + group.other_w) / 0.8 / VOLTS}
                    ),
                }
                for number, group in enumerate(self._of_kind(kind))
                if group.plugged
            ]
        return msgspec.convert(document, Config, dec_hook=parse_value)

    def give_each_card_a_circuit(self) -> None:
        if cards := self._on_no_circuit():
            self._new_group("circuit", cards)

    def add(self) -> bool:
        """Plugs a new card into some circuit and some supply, and leaves the configuration as it is."""
        if len(self.cards) == MAX_CARDS:
            return False
        card = self._new_card()
        self.unseen.add(card)
        self.unlisted.add(card)
        self.suspects.add(card)
        for groups in filter(None, map(self._of_kind, ("circuit", "psu"))):
            self._pick.choice(groups).plugged.append(card)
        return True

    def move(self) -> str:
        """Changes the rig while it is off, and returns what was done."""
        pick = self._pick
        first, second = pick.sample(self.cards, 2)
        kind = pick.choice(("renumberings", "swaps", "swaps", "additions", "moves to an empty slot"))
        if kind == "swaps":
            first.bus, first.port, second.bus, second.port = second.bus, second.port, first.bus, first.port
            self.suspects |= {first, second}
            # These kinds of cable stay with the slots.
            staying = [each for each in ("circuit", "psu") if pick.random() < 0.5]
            for group in (group for each in staying for group in self._of_kind(each)):
                group.plugged = [{first: second, second: first}.get(card, card) for card in group.plugged]
        elif kind == "moves to an empty slot" and self._has_ports:
            self._put_in_new_slot(first)
            self.suspects.add(first)
            for groups in filter(None, map(self._of_kind, ("circuit", "psu"))):
                for group in groups:
                    group.plugged = [card for card in group.plugged if card is not first]
                pick.choice(groups).plugged.append(first)
        elif not (kind == "additions" and self.add()):
            kind, from_bus = "renumberings", first.bus
            for card in self.cards:
                card.bus += card.bus >= from_bus
        return kind
