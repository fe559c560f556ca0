import pytest

from splitserve.kernels.cpu.core_lending import CoreLending, make_busy_flags
from splitserve.kernels.cpu.library import load


@pytest.fixture
def library():
    library = load("portable")
    threads = library.usable_threads()
    yield library
    library.set_threads(threads)


def test_a_step_has_the_cores_of_idle_workers_only_until_they_want_them(library):
    ours, second, third = (
        CoreLending(flag, own_threads=2, host_cores=6) for flag in make_busy_flags(3)
    )
    ours.attach(library)
    with ours.running_step():
        assert library.usable_threads() == 6
        with second.running_step():
            assert library.usable_threads() == 3
            with third.running_step():
                assert library.usable_threads() == 2
        assert library.usable_threads() == 6


def test_a_python_without_memfd_create_can_lend_cores(monkeypatch, library):
    monkeypatch.delattr("os.memfd_create", raising=False)
    flag, _ = make_busy_flags(2)
    lending = CoreLending(flag, own_threads=1, host_cores=2)
    lending.attach(library)
    with lending.running_step():
        assert library.usable_threads() == 2
