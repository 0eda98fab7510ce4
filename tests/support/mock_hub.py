"""As much of a model hub as llama.cpp's downloader uses, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "0000"


@contextmanager
def mock_hub(repository, files):
    """Gives its address, and the list of the files that have been downloaded."""
    listing = [
        {"type": "file", "path": name, "size": len(data), "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
        for name, data in files.items()
    ]
    branches = {"branches": [{"name": "main", "targetCommit": COMMIT}]}
    pages = {
        f"/api/models/{repository}/refs": json.dumps(branches).encode(),
        f"/api/models/{repository}/tree/{COMMIT}": json.dumps(listing).encode(),
        **{f"/{repository}/resolve/{COMMIT}/{name}": data for name, data in files.items()},
    }
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if self.path.endswith(".gguf"):
                downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", downloads
        finally:
            server.shutdown()
