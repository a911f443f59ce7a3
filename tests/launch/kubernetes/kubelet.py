"""Stands in for the kubelet and the cluster's DNS: runs each pod's command as a process, and reports on it.

A pod gets its own host name, process ids and mounts. Its image is this machine, and it shares the network.
"""

import base64
import contextlib
import datetime
import http.server
import itertools
import json
import os
import pathlib
import re
import shlex
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse
import warnings

import psutil
import requests

API, TOKEN = "https://127.0.0.1:6443", "test-token"
NODE_ADDRESS, PORT = "198.51.100.1", 10250
LONGEST_STREAM = 10  # seconds, after which a log's reader has to connect again
# The Job controller delays a replacement from the time of a pod's end, so with this one it does not wait.
LONG_AGO = "2020-01-01T00:00:00Z"

session = requests.Session()
numbers = itertools.count(2)


def api(method, path, body=None):
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": kind}
    reply = session.request(method, API + path, data=body and json.dumps(body), headers=headers, verify=False)
    assert reply.ok or reply.status_code == 404, reply.text
    return reply.json()


def now():
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def expand(text, variables):
    return re.sub(r"\$\$|\$\((.*?)\)", lambda it: "$" if it[1] is None else variables.get(it[1], it[0]), text)


class NoSecret(Exception):
    """A kubelet tries such a pod again later."""


class Pod:
    def __init__(self, manifest, folder):
        self.about, self.spec = manifest["metadata"], manifest["spec"]
        self.path = f"/api/v1/namespaces/{self.about['namespace']}/pods/{self.about['name']}"
        (self.container,) = self.spec["containers"]
        variables = self.variables()
        number = next(numbers)
        self.address = f"{NODE_ADDRESS.rpartition('.')[0]}.{number}"
        self.log = folder / "logs" / f"{number:03}.{self.about['name']}"
        self.exit_file = folder / "exits" / self.about["name"]
        self.kill_at, self.has_ended = None, False

        words = [
            expand(word, variables) for word in self.container["command"] + self.container.get("args", [])
        ]
        # Where the process ids are shared, another process is number 1.
        start = '"$@"; exit $?' if self.spec.get("shareProcessNamespace") else 'exec "$@"'
        script = "\n".join([*map(shlex.join, self.set_up(folder)), start])
        namespaces = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self.process = subprocess.Popen(
            [*namespaces, "sh", "-ec", script, "pause", *words],
            env={**os.environ, "KUBERNETES_SERVICE_HOST": "127.0.0.1", "TMPDIR": "/run", **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.log.touch()
        self.reader = threading.Thread(target=self.keep_output, daemon=True)
        self.reader.start()
        self.report("Running", running={})

    def variables(self):
        found = {}
        for entry in self.container.get("env", ()):
            match entry.get("valueFrom"):
                case {"fieldRef": reference}:
                    found[entry["name"]] = self.field(reference)
                case {"secretKeyRef": {"name": name, "key": key}}:
                    secret = api("GET", f"/api/v1/namespaces/{self.about['namespace']}/secrets/{name}")
                    if "data" not in secret:
                        raise NoSecret
                    found[entry["name"]] = base64.b64decode(secret["data"][key]).decode()
                case _:
                    found[entry["name"]] = expand(entry.get("value", ""), found)
        return found

    def field(self, reference):
        section, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", reference["fieldPath"]).groups()
        return self.about[section].get(key, "")

    def set_up(self, folder):
        yield ["hostname", self.spec.get("hostname") or self.about["name"]]
        yield ["mount", "--bind", str(folder / "hosts"), "/etc/hosts"]
        yield ["mount", "-t", "tmpfs", "run", "/run"]
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            target = mount["mountPath"]
            match volumes[mount["name"]]:
                case {"hostPath": {"path": source}}:
                    yield ["mount", "--bind", source, target]
                case {"emptyDir": {"medium": "Memory"}}:
                    yield ["mount", "-t", "tmpfs", "memory", target]
                case {"downwardAPI": {"items": [item]}}:
                    text, path = self.field(item["fieldRef"]), f"{target}/{item['path']}"
                    yield ["mkdir", target]
                    yield ["sh", "-c", 'printf %s "$0" > "$1"', text, path]
        yield ["cd", self.container.get("workingDir", "/")]

    def keep_output(self):
        with self.log.open("ab", 0) as log:
            for line in self.process.stdout:
                log.write(f"{now()} ".encode() + line)

    def report(self, phase, **state):
        container = {"name": self.container["name"], "image": self.container["image"], "state": state}
        status = {"phase": phase, "podIP": self.address, "containerStatuses": [container]}
        api("PATCH", f"{self.path}/status", {"status": status})

    def sync(self, about):
        if self.has_ended:
            if "deletionTimestamp" in about and about["deletionGracePeriodSeconds"]:
                api("DELETE", self.path, {"gracePeriodSeconds": 0})
        elif (code := self.process.poll()) is not None:
            self.reader.join()
            self.has_ended = True
            ending = {"exitCode": 128 - code if code < 0 else code, "finishedAt": LONG_AGO}
            self.exit_file.write_text(str(ending["exitCode"]))
            self.report("Failed" if code else "Succeeded", terminated=ending)
        elif "deletionTimestamp" in about and self.kill_at is None:
            self.kill_at = time.monotonic() + about["deletionGracePeriodSeconds"]
            self.send(signal.SIGTERM)
        elif self.kill_at and time.monotonic() > self.kill_at:
            self.process.kill()

    def send(self, signum):
        with contextlib.suppress(psutil.Error, IndexError):
            first = psutil.Process(self.process.pid).children()[0]
            (first.children()[0] if self.spec.get("shareProcessNamespace") else first).send_signal(signum)


class Logs(http.server.BaseHTTPRequestHandler):
    """What the API server asks a node for `kubectl logs --follow --timestamps`."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        pod = self.server.pods[url.path.split("/")[3]]
        since = dict(urllib.parse.parse_qsl(url.query)).get("sinceTime", "")[:19].encode()
        self.send_response(200)
        self.end_headers()
        cut = time.monotonic() + LONGEST_STREAM
        with pod.log.open("rb") as log, contextlib.suppress(OSError):
            while True:
                is_last = pod.has_ended or time.monotonic() > cut
                self.wfile.write(b"".join(line for line in log if line >= since))
                if is_last:
                    return self.connection.unwrap()
                time.sleep(0.1)

    def log_message(self, *_):
        pass


def serve_logs(folder, pods):
    server = http.server.ThreadingHTTPServer((NODE_ADDRESS, PORT), Logs)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificates/apiserver.crt", folder / "certificates/apiserver.key")
    server.socket, server.pods = context.wrap_socket(server.socket, server_side=True), pods
    threading.Thread(target=server.serve_forever, daemon=True).start()


def register_node():
    resources = {"cpu": "64", "memory": "512Gi", "pods": "100", "nvidia.com/gpu": "8"}
    status = {
        "capacity": resources,
        "addresses": [{"type": "InternalIP", "address": NODE_ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
    }
    api("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": status})


def publish_names(hosts):
    """As the cluster's DNS does, name the pods that the control plane lists as ready behind a Service."""
    lines = ["127.0.0.1 localhost"]
    for group in api("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"]:
        service = group["metadata"]["labels"]["kubernetes.io/service-name"]
        for pod in group.get("endpoints") or ():
            if pod["conditions"]["ready"] and "hostname" in pod:
                lines.append(f"{pod['addresses'][0]} {pod['hostname']}.{service} {pod['hostname']}")
    with hosts.open("r+") as file:  # The pods have this very file mounted, and must never find it empty.
        file.write("\n".join([*lines, ""]).ljust(4096))


def main(folder):
    warnings.simplefilter("ignore")  # about the API server's own certificate
    pods = {}
    (folder / "logs").mkdir()
    (folder / "exits").mkdir()
    (folder / "hosts").touch()
    serve_logs(folder, pods)
    register_node()
    print("registered")
    while True:
        publish_names(folder / "hosts")
        listed = api("GET", "/api/v1/pods?fieldSelector=spec.nodeName=node")["items"]
        for name in pods.keys() - {manifest["metadata"]["name"] for manifest in listed}:
            pods[name].process.kill()  # It was deleted by force.
        for manifest in listed:
            name = manifest["metadata"]["name"]
            with contextlib.suppress(NoSecret):
                pods[name] = pods.get(name) or Pod(manifest, folder)
                pods[name].sync(manifest["metadata"])
        time.sleep(0.5)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
