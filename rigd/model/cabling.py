"""What rigd remembers so that the configuration stays with the physical cards."""

from msgspec import Struct

# By table of the configuration and by bus address in it: the cards that the address has meant. A card is its
# UUID, or "@" and its place until it has told its UUID.
Meanings = dict[str, dict[str, tuple[str, ...]]]


class Spot(Struct, frozen=True):
    """Where a card is."""

    uuid: str | None
    bus_id: str
    place: str
    order: int  # Its position among the cards on the bus, which a renumbering keeps.

    @property
    def card(self) -> str:
        return self.uuid or f"@{self.place}"


class Listing(Struct, frozen=True, order=True):
    """How a circuit or a supply names a card."""

    label: str
    spelling: str


class CardCabling(Struct, frozen=True):
    spot: Spot
    listings: tuple[Listing, ...] = ()
    maybe: tuple[str, ...] = ()  # The labels of the budgets that it may have joined when it was moved.


class Cabling(Struct, frozen=True):
    cards: dict[str, CardCabling] = {}  # By UUID.
    meanings: Meanings | None = None  # None until a configuration has been read against these cards.
    slots: dict[str, tuple[str, ...]] = {}  # The labels of the budgets whose cables may end at each slot.
