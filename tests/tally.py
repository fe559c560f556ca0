"""A pytest plugin that makes a check's last line "N passed, N failed"."""


def pytest_unconfigure(config):
    outcomes = config.pluginmanager.get_plugin("terminalreporter").stats
    passed = len(outcomes.get("passed", []))
    failed = len(outcomes.get("failed", [])) + len(outcomes.get("error", []))
    print(f"{passed} passed, {failed} failed")
