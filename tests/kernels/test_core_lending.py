from splitserve.kernels.cpu.core_lending import CoreLending, make_busy_flags


def test_a_short_step_borrows_the_cores_of_idle_workers_only():
    a, b, c = (CoreLending(flag, own_threads=4, host_cores=12) for flag in make_busy_flags(3))
    with (
        a.running_step(is_short=False) as long_step,
        b.running_step(is_short=True) as beside_one,
        c.running_step(is_short=True) as beside_two,
    ):
        assert (long_step, beside_one, beside_two) == (4, 6, 4)
    with c.running_step(is_short=True) as alone:
        assert alone == 12
