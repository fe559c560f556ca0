"""Cache blocks cross from one process's device memory to another's."""

import multiprocessing

import pytest
import torch

from splitserve.kernels.gpu.local import local_kernels
from splitserve.kvtransfer import tcp
from splitserve.kvtransfer.choose import choose_transport
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.ucx import nixl_package

BLOCK_BYTES = 16 * 70_272  # R1's
HOST = "127.0.0.1"


def open_pool(kind, name, pool):
    tcp._HostPool = tcp.StagedPool  # so that a rehearsal takes a GPU's path
    pool.sum().item()  # waits for the device
    return choose_transport(kind, HOST, None).open(name, pool, HOST, HOST)


def filled(device):
    source = torch.Generator().manual_seed(0)
    return torch.randint(256, (8, BLOCK_BYTES), dtype=torch.uint8, generator=source).to(device)


def own(kind, device, pipe):
    transport = open_pool(kind, f"owner-{kind}", filled(device))
    pipe.send(transport.peer)
    pipe.recv()


@pytest.mark.parametrize("kind", ["tcp", "ucx"])
def test_blocks_arrive_whole_with_their_checksums(kind, monkeypatch):
    if kind == "ucx" and not nixl_package():
        pytest.skip("needs NIXL")
    monkeypatch.setattr(tcp, "_HostPool", tcp._HostPool)  # to be put back
    kernels, context = local_kernels(torch.float32), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    owner = context.Process(target=own, args=[kind, kernels.device, theirs], daemon=True)
    owner.start()
    theirs.close()
    try:
        source = filled(kernels.device)
        pool = torch.zeros_like(source)
        transport = open_pool(kind, f"reader-{kind}", pool)
        spans = plan_reads([range(BLOCK_BYTES)], range(BLOCK_BYTES), [7, 0, 3], [1, 6, 2], 0)[0]
        transport.read(ours.recv(), spans).result(60)
        transport.close()
    finally:
        owner.kill()
    assert torch.equal(pool[[1, 6, 2]], source[[7, 0, 3]]) and not pool[[0, 3, 4, 5, 7]].any()
    at = torch.tensor([7, 1], device=kernels.device)
    assert kernels.checksums(source, at[:1], 0) == kernels.checksums(pool, at[1:], 0)
