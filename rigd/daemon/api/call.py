"""One request to the API, as its handler sees it."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from rigd.base import text
from rigd.daemon.lifecycle import Daemon
from rigd.daemon.rig import Rig
from rigd.errors import BadInput, Forbidden, NotFound, RigError, TooMany
from rigd.host import sockets
from rigd.model.jobs import Caller, Job

T = TypeVar("T")
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
_STATUSES = ((NotFound, 404), (BadInput, 400), (Forbidden, 403), (TooMany, 429), (RigError, 409))


def status_of(error: RigError) -> int:
    return next(status for kind, status in _STATUSES if isinstance(error, kind))


def refusal_of(error: RigError) -> dict[str, object]:
    return {
        "status": status_of(error),
        "error": text.printable(error.cause),
        "advice": text.printable(error.advice),
    }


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

    @cached_property
    def admin(self) -> bool:
        return self.rig.is_admin(self.caller)

    @property
    def has_hung_up(self) -> bool:
        transport = self.http.transport
        return transport is None or sockets.has_hung_up(transport.get_extra_info("socket"))

    def require_owner(self, job: Job) -> None:
        if not (self.may_read(job) or self.admin):
            raise Forbidden(f"job {job.id} belongs to {job.user}.", "Ask them, or use sudo.")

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
