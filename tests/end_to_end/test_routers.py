"""Two router processes on one Redis. The workers have joined only the first."""

import contextlib

import pytest

from tests.support.site import RedisServer, Site
from tests.support.two_routers import (
    check_that_a_hung_router_is_left,
    check_that_hits_cross,
)

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def site(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("routers")
    with (
        contextlib.closing(RedisServer()) as redis,
        Site(folder, checkpoints["v2"], routers=2, router_flags=["--redis", redis.url]) as site,
    ):
        # Block hashes must not depend on Python's own hash seed.
        for seed in ("1", "2"):
            env = {"PYTHONHASHSEED": seed}
            site.add_workers("prefill", "decode", routers=site.router_addresses[:1], env=env)
        yield site
        assert "Traceback" not in site.output


def test_every_process_hashes_a_prefix_alike_so_it_hits_through_either_router(site):
    check_that_hits_cross(site)


def test_the_gateway_leaves_a_router_whose_python_hangs(site):
    check_that_a_hung_router_is_left(site, hung=site.hung)
