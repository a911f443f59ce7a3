"""A real etcd, API server, Job controller and scheduler, in a network namespace that has only loopback.

It needs root. `kubelet.py` stands in for the nodes.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time

from tests.launch.kubernetes import kubelet
from tests.support.processes import Job, wait_until
from tests.support.ranks import NO_DNS
from tests.support.servers import ROOT

PROGRAMS = ROOT / ".services/kubernetes/bin"

_CONTROLLERS = "job,endpointslice,garbagecollector,serviceaccount"
_KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "current-context": "test",
    "clusters": [{"name": "test", "cluster": {"server": kubelet.API, "insecure-skip-tls-verify": True}}],
    "users": [{"name": "admin", "user": {"token": kubelet.TOKEN}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
}


class ControlPlane:
    """`self.bin` has a kubectl that reaches this control plane and nothing else."""

    def __init__(self, stack, folder):
        assert (PROGRAMS / "kube-apiserver").exists(), "Run .ci/install-kubernetes.sh"
        self._stack, self._folder, self._servers = stack, folder, []
        network = (
            f"ip link set lo up && ip address add {kubelet.NODE_ADDRESS}/24 dev lo && echo up && exec cat"
        )
        holder = stack.enter_context(Job(folder, "sh", "-c", network, command=["unshare", "--net"]))
        holder.wait_for("up\n")
        self._enter = ["nsenter", f"--target={holder.process.pid}", "--net"]
        self._kubeconfig = folder / "kubeconfig"
        self._kubeconfig.write_text(json.dumps(_KUBECONFIG))
        self.bin = folder / "bin"
        self._write_kubectl()

        self._start_api_server()
        client = [f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._start(PROGRAMS / "kube-controller-manager", *client, f"--controllers={_CONTROLLERS}")
        self._start(PROGRAMS / "kube-scheduler", *client)
        self._start(sys.executable, kubelet.__file__, folder).wait_for("registered")
        self.wait_until(lambda: self.get("serviceaccounts"))

    def _write_kubectl(self):
        self.bin.mkdir()
        own = [f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self._folder / 'cache'}"]
        command = shlex.join([*self._enter, str(PROGRAMS / "kubectl"), *own])
        (self.bin / "kubectl").write_text(f'#!/bin/sh\nGOGC=off GOMAXPROCS=1 exec {command} "$@"\n')
        (self.bin / "kubectl").chmod(0o755)

    def _start_api_server(self):
        etcd = "http://127.0.0.1:2379"
        urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        self._start(PROGRAMS / "etcd", "--data-dir=etcd", "--unsafe-no-fsync", *urls)
        subprocess.run(
            ["openssl", "genrsa", "-out", "key"], cwd=self._folder, check=True, capture_output=True
        )
        (self._folder / "tokens").write_text(f"{kubelet.TOKEN},admin,1,system:masters\n")
        options = {
            "etcd-servers": etcd,
            "cert-dir": "certificates",
            "bind-address": "127.0.0.1",
            "advertise-address": kubelet.NODE_ADDRESS,
            "service-cluster-ip-range": "192.0.2.0/24",
            "token-auth-file": "tokens",
            "service-account-issuer": "https://test.invalid",
            "service-account-key-file": "key",
            "service-account-signing-key-file": "key",
            "disable-admission-plugins": "TaintNodesByCondition",
        }
        self._start(PROGRAMS / "kube-apiserver", *(f"--{name}={value}" for name, value in options.items()))
        ready = [self.bin / "kubectl", "get", "--raw=/readyz"]
        self.wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0)

    def _start(self, *command):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        env = {**NO_DNS, "PATH": path, "KUBECONFIG": self._kubeconfig, "no_proxy": "*", "NO_PROXY": "*"}
        env |= {"GOGC": 400, "GOMAXPROCS": 1}  # These save CPU time.
        self._servers.append(
            self._stack.enter_context(Job(self._folder, *command, command=self._enter, env=env))
        )
        return self._servers[-1]

    def kubectl(self, *words, given=None):
        done = subprocess.run(
            [self.bin / "kubectl", *words], input=json.dumps(given), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kind, *options):
        return json.loads(self.kubectl("get", kind, *options, "--output=json"))["items"]

    def evict(self, pod, **options):
        """As draining its node does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        url = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        self.kubectl("create", f"--raw={url}", "--filename=-", given={**eviction, "deleteOptions": options})

    @contextlib.contextmanager
    def cordoned(self):
        """Meanwhile no new pod starts."""
        self.kubectl("cordon", "node")
        try:
            yield
        finally:
            self.kubectl("uncordon", "node")

    def exit_code(self, pod):
        """Waits for the pod's end. The API server forgets an evicted pod too soon to be asked."""
        file = self._folder / "exits" / pod
        return int(wait_until(lambda: file.exists() and file.read_text(), 150))

    def outputs(self, job):
        """What each pod that the Job has ever had has written, oldest first."""
        files = sorted((self._folder / "logs").glob(f"*.{job}-*"))
        return {file.name.partition(".")[2]: file.read_text() for file in files}

    def pod_that_says(self, job, text, index=None):
        def find():
            prefix = job if index is None else f"{job}-{index}-"
            pods = (pod for pod, output in self.outputs(job).items() if text in output)
            return next((pod for pod in pods if pod.startswith(prefix)), None)

        return wait_until(find, 150, lambda: f"{self.outputs(job)}\n{self._servers[-1].output}")

    def wait_until(self, condition):
        """For conditions that call kubectl, which is too costly to repeat at once."""

        def check():
            assert all(server.process.poll() is None for server in self._servers), describe()
            return condition() or time.sleep(0.7)

        def describe():
            return "\n".join(server.output[-2000:] for server in self._servers)

        return wait_until(check, 150, describe)


@contextlib.contextmanager
def running(folder):
    with contextlib.ExitStack() as stack:
        yield ControlPlane(stack, folder)
