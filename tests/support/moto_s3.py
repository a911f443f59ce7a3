"""moto's S3, one request at a time: its check for If-None-Match and its write are separate steps.

Run as `python -m tests.support.moto_s3 PORT`.
"""

import io
import logging
import sys
import threading

import werkzeug.serving
import werkzeug.wsgi
from moto.moto_server.werkzeug_app import create_backend_app

_app = create_backend_app("s3")
_one_at_a_time = threading.Lock()


def serve(environ, start_response):
    # Read the body first, so that a stopped client blocks nobody and a killed one's request is dropped.
    body = werkzeug.wsgi.get_input_stream(environ).read()
    with _one_at_a_time:
        return _app({**environ, "wsgi.input": io.BytesIO(body)}, start_response)


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    werkzeug.serving.run_simple("127.0.0.1", int(sys.argv[1]), serve, threaded=True)
