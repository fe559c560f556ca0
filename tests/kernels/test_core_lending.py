from splitserve.kernels.cpu import core_lending


def test_a_short_step_borrows_the_cores_of_idle_neighbours_only(monkeypatch):
    monkeypatch.setattr(core_lending, "usable_cores", lambda: 12)
    threads = []
    a, b, c = (core_lending.CoreLending(s, 4, threads.append) for s in core_lending.make_seats(3))
    with a.stepping(False), b.stepping(True), c.stepping(True):
        pass
    with c.stepping(True):
        pass
    assert threads == [4, 6, 4, 12]
