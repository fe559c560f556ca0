"""HTTP connections that a client keeps in its pool between requests."""

import contextlib
import http.client
import time

import pytest

from tests.support.harness import Harness

# httpx, and so OpenAI's client, reuses a connection for this long. It is also uvicorn's own limit.
POOLED_SECONDS = 5


@pytest.mark.full
def test_the_gateway_does_not_close_a_connection_that_a_client_may_be_about_to_reuse():
    def ask_for_status():
        connection.request("GET", "/status")
        response = connection.getresponse()
        response.read()
        return response.status

    with Harness() as harness:
        connection = http.client.HTTPConnection(harness.url.removeprefix("http://"))
        with contextlib.closing(connection):
            assert ask_for_status() == 200
            time.sleep(POOLED_SECONDS + 1)
            assert ask_for_status() == 200
