"""`caravan plan` and `caravan serve`, as their users run them."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.lab import CLIENT_ENVIRONMENT, RUN_SECONDS, address_list
from tools.process import poll
from tools.small_model import PROMPT

# The dense model's cache is then 128 MiB, and its other needs are small.
LARGE_CACHE = ["-c", 32768, "-np", 1, "-ub", 16]


def attempt_plan(lab, model, workers, *options, env=None, **lab_options):
    arguments = ["plan", model, "--rpc", address_list(workers), *options]
    return lab.caravan(*arguments, env=CLIENT_ENVIRONMENT | (env or {}), **lab_options)


def plan(lab, model, workers, *options, **lab_options):
    result = attempt_plan(lab, model, workers, "--json", *options, **lab_options)
    assert result.status == 0, result.log
    return json.loads(result.output)


def placed_workers(plan):
    return [plan["devices"][stage["device"]]["worker"] for stage in plan["placement"]["stages"]]


def on_host(host, function):
    """Calls the function on a thread whose sockets are that host's."""

    def inside():
        with Path(f"/run/netns/{host.namespace}").open() as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(inside).result()


class Endpoint:
    """A command that runs llama-server, once or several times. Unless it has a port, any will do."""

    def __init__(self, lab, command, env=None, **options):
        port = [] if "--port" in command else ["--port", 0]
        self.process = lab.start([*command, *port], env=CLIENT_ENVIRONMENT | (env or {}), **options)
        self.starts = 0
        self.await_start()

    def await_start(self):
        def addresses():
            return re.findall(r"server is listening on (http://\S+)\s", self.process.log())[self.starts :]

        poll(lambda: addresses() or self.process.popen.poll() is not None, RUN_SECONDS)
        assert addresses(), self.process.log()[-4000:]
        self.url = addresses()[0]
        self.starts += 1

    def placed_workers(self):
        """By the last plan that it printed."""
        return re.findall(r"^(.+) CPU +\[[#.]+\]", self.process.log().rpartition("\nPlacement")[2], re.M)

    def stream(self, tokens):
        """The pieces of a greedy answer, through OpenAI's own client."""
        from openai import DefaultHttpxClient, OpenAI

        direct = DefaultHttpxClient(trust_env=False)
        with OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
            for chunk in client.chat.completions.create(
                model=client.models.list().data[0].id,
                messages=[{"role": "user", "content": PROMPT}],
                max_tokens=tokens,
                temperature=0,
                stream=True,
                extra_body={"ignore_eos": True},
            ):
                yield chunk.choices[0].delta.content or ""

    def assert_recites(self, model):
        pieces = list(self.stream(len(model.recital)))
        assert "".join(pieces).strip() == model.recital.strip()
        assert len(pieces) > 10


def serve(lab, model, *options, **lab_options):
    separator = [] if "--" in options else ["--"]
    return Endpoint(lab, [lab.caravan_path, "serve", model, *options, *separator], **lab_options)
