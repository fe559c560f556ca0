import pytest

from tests.support.command_line import run_in_process


@pytest.fixture
def config_of(monkeypatch):
    """Gives the config that a service's command would start with."""
    started = []
    monkeypatch.setattr(
        "splitserve.launch.process.run_service", lambda serve, _: started.append(serve.args[0])
    )
    monkeypatch.setattr("splitserve.cli.up.run_cluster", lambda config, _: started.append(config))

    def start(*arguments, **variables):
        result = run_in_process(*arguments, variables=variables)
        assert result.returncode == 0, result.stderr
        return started.pop()

    return start
