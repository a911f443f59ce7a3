"""Beaker on loopback, for the real client: gRPC over TLS, and REST for submission."""

import atexit
import concurrent.futures
import contextlib
import datetime
import functools
import http.server
import ipaddress
import json
import os
import pathlib
import shutil
import tempfile
import threading
import urllib.parse

import grpc
import pytest
from beaker import beaker_pb2, beaker_pb2_grpc
from beaker.config import Config
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

TOKEN = "beaker-token-of-the-tests"


@functools.cache
def _certificate():
    """Make one certificate per process, because gRPC reads its trusted roots only once."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "127.0.0.1")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(loopback, critical=False).sign(key, hashes.SHA256())
    folder = tempfile.mkdtemp(prefix="det-lite-beaker-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path, pem = pathlib.Path(folder, "root.pem"), serialization.Encoding.PEM
    path.write_bytes(certificate.public_bytes(pem))
    return key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()), path


class FakeBeaker(beaker_pb2_grpc.BeakerServicer):
    def __init__(self):
        self.url = ""
        self.env = {}  # the variables that point a client at this server
        self.user = "tester"
        self.secrets = []  # the names that every workspace holds
        self.descriptions = {}  # by workload id; any other id is not found
        self.updates = []  # (workload id, description)
        self.submissions = []  # dicts of id, workspace, name and spec, the last as it was sent
        self.calls = []  # the name of each request
        self.refusal = None  # (HTTP status, message) with which to answer submissions
        self.answering = threading.Event()  # clear it, and gRPC calls hang
        self.answering.set()

    def _admit(self, call, context):
        self.calls.append(call)
        self.answering.wait()
        if dict(context.invocation_metadata()).get("authorization") != f"bearer {TOKEN}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid token")

    def _workload(self, workload_id, context):
        if workload_id not in self.descriptions:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such workload")
        experiment = beaker_pb2.Experiment(id=workload_id, description=self.descriptions[workload_id])
        return beaker_pb2.Workload(experiment=experiment)

    def ResolveWorkspaceName(self, request, context):
        self._admit("ResolveWorkspaceName", context)
        workspace_id = f"{request.owner_name}--{request.workspace_name}"
        return beaker_pb2.ResolveWorkspaceNameResponse(workspace_id=workspace_id)

    def GetWorkspace(self, request, context):
        self._admit("GetWorkspace", context)
        return beaker_pb2.GetWorkspaceResponse(workspace=beaker_pb2.Workspace(id=request.workspace_id))

    def GetUser(self, request, context):
        self._admit("GetUser", context)
        return beaker_pb2.GetUserResponse(user=beaker_pb2.User(id="user-1", name=self.user))

    def ListSecrets(self, request, context):
        self._admit("ListSecrets", context)
        return beaker_pb2.ListSecretsResponse(secrets=[beaker_pb2.Secret(name=name) for name in self.secrets])

    def GetWorkload(self, request, context):
        self._admit("GetWorkload", context)
        return beaker_pb2.GetWorkloadResponse(workload=self._workload(request.workload_id, context))

    def UpdateWorkload(self, request, context):
        self._admit("UpdateWorkload", context)
        self._workload(request.workload_id, context)
        self.descriptions[request.workload_id] = request.description
        self.updates.append((request.workload_id, request.description))
        return beaker_pb2.UpdateWorkloadResponse(workload=self._workload(request.workload_id, context))

    def submit(self, path, authorization, spec):
        self.calls.append("POST")
        address = urllib.parse.urlsplit(path)
        *prefix, workspace, resource = address.path.strip("/").split("/")
        if authorization != f"Bearer {TOKEN}":
            return 401, {"message": "invalid token"}
        if (prefix, resource) != (["api", "v3", "workspaces"], "experiments"):
            return 404, {"message": "no such route"}
        if self.refusal:
            return self.refusal[0], {"message": self.refusal[1]}
        workload_id = f"01EXPERIMENT{len(self.submissions) + 1}"
        name = dict(urllib.parse.parse_qsl(address.query)).get("name")
        self.descriptions[workload_id] = spec.get("description", "")
        self.submissions.append({"id": workload_id, "workspace": workspace, "name": name, "spec": spec})
        return 200, {"id": workload_id}


class _Rest(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        spec = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply = self.server.fake.submit(self.path, self.headers["Authorization"], spec)
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_beaker(folder):
    """Yield a `FakeBeaker`. Meanwhile this process's variables point every client at it."""
    fake = FakeBeaker()
    key, certificate = _certificate()
    with contextlib.ExitStack() as stack:
        rpc = grpc.server(stack.enter_context(concurrent.futures.ThreadPoolExecutor(4)))
        beaker_pb2_grpc.add_BeakerServicer_to_server(fake, rpc)
        credentials = grpc.ssl_server_credentials([(key, certificate.read_bytes())])
        rpc_address = f"127.0.0.1:{rpc.add_secure_port('127.0.0.1:0', credentials)}"
        rpc.start()
        stack.callback(lambda: rpc.stop(None).wait())
        stack.callback(fake.answering.set)

        rest = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Rest))
        rest.fake, fake.url = fake, f"http://127.0.0.1:{rest.server_port}"
        threading.Thread(target=rest.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(rest.shutdown)

        config = pathlib.Path(folder, "beaker-config.yml")
        addresses = {"agent_address": fake.url, "rpc_address": rpc_address}
        config.write_text(json.dumps({**addresses, "user_token": TOKEN, "default_workspace": "org/default"}))
        fake.env = {
            "BEAKER_CONFIG": str(config),
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate),
            "no_proxy": "127.0.0.1",
        }
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in {"BEAKER_ADDR", "BEAKER_TOKEN"} & set(os.environ):
            patch.delenv(name)
        for name, value in fake.env.items():
            patch.setenv(name, value)
        # Without its config file the client silently chooses the real service.
        chosen = Config.from_env()
        assert (chosen.agent_address, chosen.rpc_address) == (fake.url, rpc_address)
        yield fake
