"""What rigd remembers so that the configuration stays with the physical cards."""

from msgspec import Struct

# The cards that each bus address has meant, by the label of a table in the configuration and then by address.
# A card is named by its UUID, or by "@" and its place while its UUID is unknown.
Meanings = dict[str, dict[str, tuple[str, ...]]]


class Spot(Struct, frozen=True):
    """Where a card is."""

    uuid: str | None
    bus_id: str
    place: str  # The slot's name from pcie.place_of, which survives a renumbering of the buses.
    order: int  # Its position among the cards on the bus, which a renumbering keeps.

    @property
    def card(self) -> str:
        return self.uuid or f"@{self.place}"


class Listing(Struct, frozen=True, order=True):
    """One mention of a card in the `gpus` of a circuit or a supply."""

    label: str  # The label of that circuit or supply.
    spelling: str  # The address, UUID or name as it is written there.


class CardCabling(Struct, frozen=True):
    """Where a card was last seen, and which budgets it may draw from."""

    spot: Spot
    listings: tuple[Listing, ...] = ()
    maybe: tuple[str, ...] = ()  # The labels of the budgets that it may have joined when it was moved.

    @property
    def listed_budgets(self) -> list[str]:
        return list(dict.fromkeys(listing.label for listing in self.listings))


class Cabling(Struct, frozen=True):
    cards: dict[str, CardCabling] = {}  # By UUID.
    meanings: Meanings | None = None  # None until a configuration has been read against these cards.
    slots: dict[str, tuple[str, ...]] = {}  # The labels of the budgets whose cables may end at each slot.
