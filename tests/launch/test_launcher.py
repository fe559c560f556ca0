"""The launcher, with real routers as its children because they start quickly."""

import signal

import pytest

from splitserve.config import RouterConfig, RoutingConfig
from splitserve.errors import UserError
from splitserve.launch.command_line import router_command
from splitserve.launch.launcher import Launcher

ROUTER = router_command(RouterConfig(grpc_port=0))


@pytest.fixture(autouse=True)
def restore_signal_handlers():
    """A launcher that has stopped its children leaves these signals ignored."""
    handlers = {stop: signal.getsignal(stop) for stop in (signal.SIGINT, signal.SIGTERM)}
    yield
    for stop, handler in handlers.items():
        signal.signal(stop, handler)


def test_a_death_is_named_and_the_other_children_are_stopped_even_if_frozen():
    with Launcher() as launcher:
        frozen = launcher.start(ROUTER)
        killed = launcher.start(ROUTER)
        launcher.wait_until_ready()
        assert frozen.address.startswith("127.0.0.1:")

        frozen.process.send_signal(signal.SIGSTOP)
        killed.process.kill()
        assert launcher.wait_for_death() is killed
        assert killed.cause_of_death() == (
            f"The router 2 (pid {killed.process.pid}) was ended by SIGKILL. "
            "It may have run out of memory."
        )
    assert frozen.process.poll() is not None


def test_a_child_that_cannot_start_gives_its_own_reason():
    config = RouterConfig(grpc_port=0, routing=RoutingConfig(chat_template="{% if %}"))
    with Launcher() as launcher:
        launcher.start(router_command(config))
        with pytest.raises(UserError, match="not valid Jinja"):
            launcher.wait_until_ready()
