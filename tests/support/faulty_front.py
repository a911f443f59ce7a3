"""An HTTP front for an object store on loopback, where a test decides what goes wrong."""

import contextlib
import dataclasses
import http.client
import http.server
import threading


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: dict  # names in lower case
    body: bytes
    backend: str

    def forward(self):
        """The real server's status, headers and body."""
        with contextlib.closing(http.client.HTTPConnection(self.backend, timeout=60)) as connection:
            headers = {name: value for name, value in self.headers.items() if name != "expect"}
            connection.request(self.method, self.path, self.body, headers)
            response = connection.getresponse()
            return response.status, {k.lower(): v for k, v in response.getheaders()}, response.read()


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>refused by the test</Message></Error>".encode()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, self.path, headers, body, self.server.backend)
        self.server.requests.append(request)
        reply = self.server.rule(request)
        self.close_connection = True
        if reply is None:
            return
        status, headers, body = reply
        self.send_response_only(status)
        for name, value in {"content-length": len(body), **headers, "connection": "close"}.items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class FaultyFront(http.server.ThreadingHTTPServer):
    """Set `rule` to a function from a Request to a reply like `forward`'s, or to None to hang up."""

    request_queue_size = 128
    daemon_threads = False

    def __init__(self, backend_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.backend = backend_url.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rule = Request.forward
        self.requests = []
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    @contextlib.contextmanager
    def outage(self, kind="errors"):
        """The store is away until the block ends.

        Requests get a 503 with "errors", lose their connection with "resets", and get no reply with "hangs".
        """
        over, usual = threading.Event(), self.rule

        def away(request):
            if kind == "hangs":
                over.wait()
            return refusal(503, "ServiceUnavailable") if kind == "errors" else None

        self.rule = away
        try:
            yield
        finally:
            self.rule = usual
            over.set()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self._thread.join()
        self.server_close()
