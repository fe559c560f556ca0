"""These tests run the real services in one process, over a made-up model."""

import shutil

import openai
import pytest

from tests.support.harness import Harness


@pytest.fixture(scope="module", params=["harness", pytest.param("real", marks=pytest.mark.full)])
def served(request):
    """A cluster that tests leave as it was. `make test-full` repeats them on the real one."""
    if request.param == "real":
        yield request.getfixturevalue("cluster")
        return
    with Harness(kv_cache_tokens=8192, max_model_len=2048) as harness:
        harness.add_workers("prefill", "decode")
        yield harness


@pytest.fixture(scope="module")
def sdk(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield chromium
        chromium.close()
