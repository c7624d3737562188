"""Keeps the configuration matched to the cards as they come, go and move."""

from collections.abc import Sequence

from msgspec.structs import replace

from rigd.daemon.store import from_0_1_0
from rigd.daemon.store.powerfile import PowerFile
from rigd.model.config import Circuit, Config
from rigd.model.readings import Sighting
from rigd.policy.cabling.resolve import Resolved, Survey, resolve, survey, with_doubts


class Cabling:
    def __init__(self, power_file: PowerFile, known_circuits: Sequence[Circuit]) -> None:
        self._power_file = power_file
        self._known_circuits = tuple(known_circuits)
        self._resolved_from: object = None
        self.resolved = Resolved(power_file.memory.config or Config(), power_file.memory.cabling)

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def written(self) -> Config | None:
        return self._power_file.memory.config

    def follow(self, sightings: Sequence[Sighting]) -> None:
        file, cards = self._power_file, survey(sightings)
        written = file.memory.config
        if written and self._resolved_from != (written, cards, file.memory.cabling):
            self.resolved = self._resolve(written, cards)
            file.update(cabling=self.resolved.memory)
            self._resolved_from = written, cards, file.memory.cabling

    def budgeted_with(self, written: Config, sightings: Sequence[Sighting]) -> set[str]:
        """Returns the cards that another configuration would have on a circuit or a supply."""
        return {
            card for group in self._resolve(written, survey(sightings)).config.groups for card in group.gpus
        }

    def _resolve(self, written: Config, cards: Survey) -> Resolved:
        config = replace(written, circuits=written.circuits or self._known_circuits)
        memory = self._power_file.memory.cabling
        if memory.meanings is None:
            memory = from_0_1_0.first_cabling(config, cards.spots, memory)
        return resolve(config, cards, memory)

    def doubts(self, uuid: str) -> tuple[str, ...]:
        """Returns the labels of the budgets that a card may have joined when it was moved."""
        card = self._power_file.memory.cabling.cards.get(uuid)
        return card.maybe if card else ()

    def set_doubts(self, uuid: str, labels: tuple[str, ...]) -> None:
        if uuid in (cabling := self._power_file.memory.cabling).cards:
            self._power_file.update(cabling=with_doubts(cabling, uuid, labels))

    def listed_budgets(self, uuid: str) -> list[str]:
        card = self._power_file.memory.cabling.cards.get(uuid)
        return card.listed_budgets if card else []
