"""The transport through a process group: NCCL on cards, and gloo on the CPU.

A transport moves messages of the shape (ranks, records, record size).
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rigd.runtime.collectives import wire
from rigd.runtime.collectives.codec import Codec, FloatCodec

# NCCL pins about 19 MB of host memory for each pair of a sender and a receiver, which is 12 GB if 26 ranks
# all send to all. Between rigs, every rank's message would also cross the network. So larger groups sum
# within teams of neighbouring ranks first.
MOST_RANKS_WITHOUT_TEAMS = 8
LARGEST_TEAM = 6
SMALLEST_USEFUL_TEAM = 3
PARTIAL_SUM_BITS = 8  # The teams' sums are few, so they can afford enough bits to add no error to int4's.


def form_teams(machines: Sequence[str]) -> list[range]:
    """Returns the teams for ranks on these machines. One team means that all send to all."""
    everyone = range(len(machines))
    # Teams need sends and receives. Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch 2.7 to 2.10 does not group
    # those, so they deadlock, and with gloo they upset its count of collectives.
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # type: ignore[attr-defined]
        return [everyone]
    teams = []
    for _, run in itertools.groupby(everyone, machines.__getitem__):
        ranks = list(run)
        count = 1 if len(ranks) <= MOST_RANKS_WITHOUT_TEAMS else math.ceil(len(ranks) / LARGEST_TEAM)
        teams += [range(ranks[0] + part.start, ranks[0] + part.stop) for part in _split(len(ranks), count)]
    return teams if len(everyone) >= SMALLEST_USEFUL_TEAM * len(teams) else [everyone]


def _split(length: int, count: int) -> list[range]:
    return [range(part * length // count, (part + 1) * length // count) for part in range(count)]


class GroupTransport:
    def __init__(self, group: dist.ProcessGroup, teams: Sequence[range]) -> None:
        self.group = group
        self._size: int = group.size()
        self._rank: int = group.rank()
        self._teams = teams

    def all_gather(self, message: Tensor) -> None:
        """Fills each rank's row of `message` with what that rank has there."""
        if self._size == 2 and message.is_cpu:  # gloo's all-gather would add a copy and a handshake.
            peer = 1 - self._rank
            self._transfer([(peer, message[self._rank])], [(peer, message[peer])])
        else:
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # before 2.13
            gather(message.view(-1), message[self._rank].view(-1), group=self.group)

    def scatter(self, message: Tensor, codec: Codec) -> Tensor:
        """Returns messages whose sum is the sum of this rank's row over all ranks."""
        if isinstance(codec, FloatCodec):
            reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            total = torch.empty_like(message[:1])
            reduce(total.view(-1), message.view(-1), group=self.group)
            return total
        if len(self._teams) > 1:
            return self._scatter_in_teams(message, codec)
        received = torch.empty_like(message)
        dist.all_to_all_single(received, message, group=self.group)
        return received

    def _scatter_in_teams(self, message: Tensor, codec: Codec) -> Tensor:
        """Each member of a team sums some of the rows for its team, and sends each sum to the row's owner."""
        rank, (_, records, size_bytes) = self._rank, message.shape
        rows_of = {
            member: rows
            for team in self._teams
            for member, rows in zip(team, _split(self._size, len(team)), strict=True)
        }
        team = next(team for team in self._teams if rank in team)
        parts = message.new_empty(len(team), len(rows_of[rank]) * records, size_bytes)
        sent = ((member, message[rows_of[member].start : rows_of[member].stop]) for member in team)
        self._transfer(sent, zip(team, parts, strict=True))

        sums = message.new_empty(len(rows_of[rank]), records, wire.record_bytes(PARTIAL_SUM_BITS))
        codec.reduce(parts, sums, codec)
        holders = [member for member, rows in rows_of.items() if rank in rows]
        received = sums.new_empty(len(holders), *sums.shape[1:])
        self._transfer(zip(rows_of[rank], sums, strict=True), zip(holders, received, strict=True))
        return received

    def _transfer(self, sends: Iterable[tuple[int, Tensor]], receives: Iterable[tuple[int, Tensor]]) -> None:
        """Sends to and receives from these peers, of which this rank itself may be one."""
        outgoing, incoming, members = dict(sends), dict(receives), dist.get_process_group_ranks(self.group)
        if self._rank in outgoing:
            incoming.pop(self._rank).view(-1).copy_(outgoing.pop(self._rank).view(-1))
        operations = [
            dist.P2POp(operation, tensor, members[peer], self.group)
            for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in tensors.items()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
