"""gcp-storage-emulator, behind a front that adds what it lacks: preconditions, paging and threads.

Run as `python -m tests.support.gcs_front PORT`.
"""

import http.server
import io
import json
import logging
import re
import sys
import threading
import urllib.parse

from gcp_storage_emulator import server, storage

PAGE_SIZE = 1000

_storage = storage.Storage(use_memory_fs=True)
# The emulator would rewrite its whole index at each request.
_storage._write_config_to_file = lambda: None
_one_at_a_time = threading.Lock()


def _page(reply, token):
    rows = [(item["name"], item) for item in reply["items"]] + [(name, None) for name in reply["prefixes"]]
    rest = sorted((row for row in rows if row[0] > token), key=lambda row: row[0])
    shown = rest[:PAGE_SIZE]
    page = {
        "items": [item for _, item in shown if item],
        "prefixes": [name for name, item in shown if not item],
    }
    return {**page, "nextPageToken": shown[-1][0]} if len(rest) > PAGE_SIZE else page


class Front(server.RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *arguments):
        super().__init__(_storage, *arguments)

    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket = re.search(r"/b/([^/]+)", url.path)
        with _one_at_a_time:
            if bucket and bucket[1] not in _storage.buckets:
                reply = _reply(404, {})
            elif query.get("ifGenerationMatch") == "0" and self.name_in(body) in self.objects(bucket):
                reply = _reply(412, {})
            else:
                reply = self.ask_emulator(body)
        if self.command == "GET" and url.path.endswith("/o") and reply.startswith(b"HTTP/1.1 200"):
            listing = json.loads(reply.partition(b"\r\n\r\n")[2])
            reply = _reply(200, _page(listing, query.get("pageToken", "")))
        self.wfile.write(reply)

    def objects(self, bucket):
        return _storage.objects.get(bucket[1], {})

    def name_in(self, body):
        return json.loads(body.split(b"\r\n\r\n")[1].split(b"\r\n")[0])["name"]

    def ask_emulator(self, body):
        network = self.rfile, self.wfile
        self.rfile, self.wfile = io.BytesIO(body), io.BytesIO()
        try:
            server.Router(self).handle(self.command)
            return self.wfile.getvalue()
        finally:
            self.rfile, self.wfile = network

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer


def _reply(status, content):
    body = json.dumps(content).encode()
    return (
        b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
        + body
    )


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    Server(("127.0.0.1", int(sys.argv[1])), Front).serve_forever()
