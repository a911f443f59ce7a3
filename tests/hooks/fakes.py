"""Slack, W&B and Comet on loopback: as much of each as its real client needs."""

import contextlib
import gzip
import http.server
import json
import threading
import time


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if body.startswith(b"\x1f\x8b"):
            body = gzip.decompress(body)
        status, reply, *headers = self.server.fake.answer(self.path, body)
        data = reply.encode() if isinstance(reply, str) else json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if isinstance(reply, str) else "application/json")
            for name, value in {"Content-Length": len(data), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = _answer

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(fake):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.fake, fake.address = fake, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield fake
        finally:
            server.shutdown()


class FakeSlack:
    SECRET = "/services/T000/B000/very-secret-part"

    def __init__(self):
        self.messages = []
        self.arrivals = []
        self.replies = []  # given first, in place of 200
        self.answering = threading.Event()
        self.answering.set()

    @property
    def url(self):
        return self.address + self.SECRET

    @property
    def text(self):
        return "\n".join(self.messages)

    def answer(self, path, body):
        self.arrivals.append(time.monotonic())
        self.answering.wait()
        if self.replies:
            return self.replies.pop(0)
        if path != self.SECRET:
            return 404, "no_service"
        self.messages.append(json.loads(body)["text"])
        return 200, "ok"


class FakeWandB:
    """Like the service, it keeps a run's history as lines, each at the offset that the client gives."""

    def __init__(self):
        self.runs = {}
        self.refusing = False
        self.on_next_history = None  # called once, and those rows are lost
        self.after_history = lambda: None

    @property
    def env(self):
        return {"WANDB_BASE_URL": self.address, "WANDB_API_KEY": "k" * 40}

    def history(self, run_id):
        return [json.loads(line) for line in self.runs[run_id]["history"]]

    def config(self, run_id):
        return {name: entry["value"] for name, entry in json.loads(self.runs[run_id]["config"]).items()}

    def answer(self, path, body):
        if self.refusing:
            return 401, {"errors": [{"message": "user is not logged in"}]}
        if path.endswith("/graphql"):
            request = json.loads(body)
            return 200, {"data": self._graphql(request["query"], request.get("variables") or {})}
        if path.endswith("/file_stream"):
            run, request = self.runs[path.split("/")[-2]], json.loads(body)
            if chunk := request.get("files", {}).get("wandb-history.jsonl"):
                if interrupt := self.on_next_history:
                    self.on_next_history = None
                    interrupt()
                    return 500, {}
                run["history"][chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
                self.after_history()
            if request.get("preempting"):
                run["preempting"] = True
            if request.get("complete"):
                run["exit_codes"].append(request.get("exitcode", 0))
        return 200, {}

    def _graphql(self, query, variables):
        if "upsertBucket" in query:
            run_id = variables.get("name") or variables["id"]
            run = self.runs.setdefault(run_id, {"history": [], "exit_codes": [], "config": "{}"})
            run.update({name: value for name, value in variables.items() if value})
            project = {"name": run.get("project", "none"), "entity": {"name": run.get("entity", "me")}}
            bucket = {"id": run_id, "name": run_id, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": {**bucket, "historyLineCount": len(run["history"])}}}
        if "historyTail" in query:
            run_id = variables["name"]
            bucket = (run := self.runs.get(run_id)) and {
                **dict.fromkeys(["logLineCount", "eventsLineCount"], 0),
                "id": run_id,
                "name": run_id,
                "historyLineCount": len(run["history"]),
                "historyTail": json.dumps(run["history"][-1:]),
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": run["config"],
                "wandbConfig": '{"t":1}',
            }
            return {"model": {"id": "1", "name": variables.get("project"), "bucket": bucket}}
        if "createArtifact(" in query:  # A table is an artifact. One that is committed needs no upload.
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        if "query ArtifactType" in query:
            return {"project": None}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.address}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"serverInfo": {"features": []}, "viewer": {"id": "1", "entity": "me", "username": "me"}}


class FakeComet:
    def __init__(self):
        self.experiments = {}  # by key: the request that made each
        self.requests = []
        self.after_metrics = lambda: None

    @property
    def env(self):
        return {"COMET_URL_OVERRIDE": f"{self.address}/clientlib/", "COMET_API_KEY": "k" * 25}

    def values(self, name):
        """Each (step, value) of a metric, as it arrived."""
        return [(each["step"], each["metricValue"]) for each in self.metrics if each["metricName"] == name]

    @property
    def metrics(self):
        batches = [request["values"] for path, request in self.requests if path.endswith("/metric")]
        return [value for batch in batches for value in batch]

    def answer(self, path, body):
        request = json.loads(body) if body.startswith(b"{") else {}
        self.requests.append((path, request))
        if path.endswith("/metric"):
            self.after_metrics()
        if "/experiment/metrics/get-all" in path:
            return 200, {
                "metrics": [{**each, "metricValue": str(each["metricValue"])} for each in self.metrics]
            }
        if "/experiment/metadata" in path:
            if (key := path.rpartition("=")[2]) not in self.experiments:
                return 404, {"msg": "no such experiment"}
            names = dict.fromkeys(["workspaceName", "projectName", "projectId", "experimentName"], "any")
            return 200, {"experimentKey": key, "archived": False, **names}
        handshake = {"runId": "1", "focusUrl": f"{self.address}/view/"}
        if path.endswith("/add/run"):
            if request["experimentKey"] in self.experiments and not request["getOrCreateEnabled"]:
                return 400, {"sdk_error_code": 90999}
            self.experiments.setdefault(request["experimentKey"], request)
            return 200, handshake
        if path.endswith("/get/run"):
            return 200, handshake
        intervals = ("is_alive_beat_duration", "gpu_monitor_interval", "cpu_monitor_interval")
        return 200, {"version": "4.9.0", **{f"{name}_millis": 10_000 for name in intervals}}
