"""Asking a cloud's metadata service whether this machine is about to be reclaimed."""

import abc
import json
import urllib.parse

from determined_lite._internal.schedulers.rank_layout import Environment
from determined_lite._internal.util.secrets import mask_text

# Short, because leaving the context waits for a request in progress.
_TIMEOUT = 2.0
_LONGEST_REPLY = 1 << 20


class Cloud(abc.ABC):
    default_url = "http://169.254.169.254"
    interval = 1.0

    def __init__(self, url: str | None) -> None:
        try:
            self._url = urllib.parse.urlsplit(url or self.default_url)
            usable = self._url.scheme in ("http", "https") and self._url.hostname and self._url.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ValueError(
                f"DET_LITE_SPOT_URL must be like http://host:port, not {mask_text(url or '')!r}."
            )

    @abc.abstractmethod
    def notice(self) -> str | None:
        """What the cloud has announced for this machine, if anything."""

    def _request(
        self, method: str, path: str, headers: dict[str, str], expected: tuple[int, ...] = (200,)
    ) -> tuple[int, str]:
        """`http.client` ignores proxies and redirects, so the request goes to this host alone."""
        import http.client

        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._url.netloc.rpartition("@")[2], timeout=_TIMEOUT)
        try:
            connection.request(method, self._url.path.rstrip("/") + path, headers=headers)
            response = connection.getresponse()
            if response.status not in expected:
                raise OSError(f"{self._url.hostname} answered {method} {path} with status {response.status}")
            return response.status, response.read(_LONGEST_REPLY).decode(errors="replace").strip()
        finally:
            connection.close()


class Aws(Cloud):
    interval = 5.0
    _token = ""

    def notice(self) -> str | None:
        status, body = self._instance_action((200, 401, 404)) if self._token else (401, "")
        if status == 401:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
            _, self._token = self._request("PUT", "/latest/api/token", lifetime)
            status, body = self._instance_action((200, 404))
        if status == 404:
            return None
        action = json.loads(body)
        return f"AWS will {action['action']} this instance at {action['time']}"

    def _instance_action(self, expected: tuple[int, ...]) -> tuple[int, str]:
        headers = {"X-aws-ec2-metadata-token": self._token}
        return self._request("GET", "/latest/meta-data/spot/instance-action", headers, expected)


class Gce(Cloud):
    default_url = "http://metadata.google.internal"

    def notice(self) -> str | None:
        _, body = self._request(
            "GET", "/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"}
        )
        return "GCE is preempting this instance" if body == "TRUE" else None


class Azure(Cloud):
    _name = ""

    def notice(self) -> str | None:
        # Every machine of a scale set is shown the events of all of them.
        self._name = self._name or self._get("instance/compute/name?api-version=2021-02-01&format=text")
        for event in json.loads(self._get("scheduledevents?api-version=2020-07-01"))["Events"]:
            mine = self._name.lower() in (name.lower() for name in event["Resources"])
            if mine and event["EventType"] != "Freeze":  # A freeze only pauses the machine.
                return f"Azure has scheduled a {event['EventType']} event for this machine"
        return None

    def _get(self, path: str) -> str:
        return self._request("GET", f"/metadata/{path}", {"Metadata": "true"})[1]


_CLOUDS: dict[str, type[Cloud]] = {"aws": Aws, "gce": Gce, "azure": Azure}


def configured_cloud(environment: Environment) -> Cloud | None:
    """The cloud that the user has named. We never guess, since that would contact unconfigured hosts."""
    name = environment.get("DET_LITE_SPOT_NOTICES", "").lower()
    if name in ("", "off"):
        return None
    if name not in _CLOUDS:
        raise ValueError(f"DET_LITE_SPOT_NOTICES must be one of {', '.join(_CLOUDS)} and off, not {name!r}.")
    return _CLOUDS[name](environment.get("DET_LITE_SPOT_URL"))
