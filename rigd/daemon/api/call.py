"""One request to the API, as its handler sees it."""

import json
import os
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from rigd.daemon.lifecycle import Daemon
from rigd.daemon.rig import Rig
from rigd.host import sockets
from rigd.model.jobs import Caller, Job

T = TypeVar("T")
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=0, le=2**62)]


@dataclass(frozen=True)
class Call:
    daemon: Daemon
    rig: Rig
    caller: Caller
    http: web.Request

    @property
    def job_id(self) -> int:
        return int(self.http.match_info["id"])

    @property
    def job(self) -> Job:
        return self.rig.jobs.get(self.job_id)

    @property
    def root(self) -> bool:
        return self.caller.uid in (0, os.geteuid())

    @property
    def admin(self) -> bool:
        return self.root or sockets.is_member(self.caller, self.rig.config.access.admin_group)

    def may_read(self, job: Job) -> bool:
        return job.uid == self.caller.uid or self.root

    def view(self, job: Job) -> Job:
        return job.in_full() if self.may_read(job) else job.for_others()

    def query(self, record: type[T]) -> T:
        return msgspec.convert(dict(self.http.query), record, strict=False)

    async def body(self, record: type[T]) -> T:
        try:
            # Unlike msgspec's, this parser takes the escapes that stand for bytes which are not UTF-8.
            document = json.loads(await self.http.read())
        except (ValueError, RecursionError) as error:
            raise msgspec.ValidationError(f"it is not JSON ({error})") from None
        return msgspec.convert(document, record)

    def labelled(self, record: Struct) -> dict[str, object]:
        return {"simulated": self.rig.simulated, **msgspec.structs.asdict(record)}


class Fields(Struct, forbid_unknown_fields=True):
    pass
