"""llama-server on workers."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.support.lab import RUN_SECONDS
from tools.small_model import PROMPT


class LlamaServer:
    def __init__(self, lab, workers, model, *options, **start_options):
        self.model = model
        self.process = lab.start_client(
            workers,
            "llama-server",
            *model.options,
            "--host",
            "127.0.0.1",
            "--port",
            0,
            *options,
            **start_options,
        )
        self.port = int(self.process.await_log(r"server is listening on http://127.0.0.1:(\d+)\s")[1])

    def post(self, path, **fields):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=RUN_SECONDS)) as connection:
            connection.request("POST", path, json.dumps(fields), {"Content-Type": "application/json"})
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, body
        return json.loads(body)

    def complete(self, prompt=PROMPT, **fields):
        """Greedily, and by default for the length of the recital."""
        defaults = {"n_predict": len(self.model.recital), "temperature": 0}
        return self.post("/completion", prompt=prompt, **(defaults | fields))
