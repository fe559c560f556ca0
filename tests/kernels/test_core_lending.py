from splitserve.kernels.cpu.core_lending import CoreLending, make_busy_flags


def test_a_short_step_borrows_the_cores_of_idle_workers_only():
    workers = [CoreLending(flag, own_threads=4, host_cores=12) for flag in make_busy_flags(3)]
    with (
        workers[0].running_step(is_short=False) as long_step,
        workers[1].running_step(is_short=True) as beside_one,
        workers[2].running_step(is_short=True) as beside_two,
    ):
        assert long_step == 4
        assert beside_one == 6
        assert beside_two == 4
    with workers[2].running_step(is_short=True) as alone:
        assert alone == 12


def test_a_python_without_memfd_create_can_lend_cores(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    flag, _ = make_busy_flags(2)
    with CoreLending(flag, own_threads=1, host_cores=2).running_step(is_short=True) as threads:
        assert threads == 2
