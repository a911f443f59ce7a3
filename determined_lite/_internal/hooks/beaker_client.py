"""The calls to the Beaker library. Only a `ClientProcess` imports this."""

import re
from typing import TYPE_CHECKING, Any

import beaker
import grpc
from beaker import beaker_pb2

if TYPE_CHECKING:
    from determined_lite._internal.hooks.sidecar import Sidecar

_DEADLINE_SECONDS = 4
_LONGEST = 1000
# The status that an earlier attempt put before the user's description.
_REACHED = r"(\d+%(, ETA \d+[dhms]( \d+[hm])?)?|step [\d,]+)"
_OUR_STATUS = re.compile(
    rf"\[({_REACHED}|(running|completed|preempted|cancelled|failed|killed)( at {_REACHED})?)\] ?"
)


def original_description(description: str, link: str | None) -> str:
    """Remove our status and link. The link may not be last, because other tasks add theirs."""
    if ours := _OUR_STATUS.match(description):
        description = description[ours.end() :]
    return re.sub(rf"(^| ){re.escape(link)}(?!\S)", "", description) if link else description


class Client:
    def __init__(self, sidecar: "Sidecar") -> None:
        self._beaker = beaker.Beaker.from_env(check_for_upgrades=False)

    def start(self, workload: str, description: str | None) -> None:
        self._workload = workload
        self._description = description
        self._link: str | None = None

    def describe(self, status: str, link: str | None) -> None:
        self._link = link
        if self._description is None:
            reply = self._ask("GetWorkload", beaker_pb2.GetWorkloadRequest(workload_id=self._workload))
            self._description = reply.workload.experiment.description
        ending = f" {link}" if link else ""
        words = f"[{status}] {original_description(self._description, link)}".rstrip()
        text = words[: _LONGEST - len(ending)] + ending
        request = beaker_pb2.UpdateWorkloadRequest(workload_id=self._workload, description=text)
        self._ask("UpdateWorkload", request)

    def finish(self, outcome: str, status: str | None = None, link: str | None = None) -> None:
        self.describe(status or outcome, link or self._link)

    def _ask(self, method: str, request: object) -> Any:
        """Call gRPC directly, because the library's wrappers have no deadline and retry for ever."""
        credentials = [("authorization", f"bearer {self._beaker.config.user_token}")]
        try:
            call = getattr(self._beaker.service, method)
            return call(request, metadata=credentials, timeout=_DEADLINE_SECONDS)
        except grpc.RpcError as error:
            raise ConnectionError(f"{method} gave {error.code().name}: {error.details()}") from None
