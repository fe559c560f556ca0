"""Cache blocks cross from one process's device memory to another's."""

import multiprocessing

import pytest
import torch

from splitserve.kernels.gpu.local import local_kernels
from splitserve.kvtransfer import tcp
from splitserve.kvtransfer.choose import choose_transport
from splitserve.kvtransfer.mapping import plan_reads
from splitserve.kvtransfer.nixl_libraries import nixl_package

# This is the size of one of R1's blocks.
BLOCK_BYTES = 16 * 70_272
HOST = "127.0.0.1"


def open_pool(kind, name, pool):
    # This makes a rehearsal on the CPU take a GPU's path.
    tcp.HostPool = tcp.StagedPool
    # Reading a value waits until the device has filled the pool.
    pool.sum().item()
    return choose_transport(kind, HOST, None).open(name, pool, HOST, HOST)


def filled_pool(device):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (8, BLOCK_BYTES), dtype=torch.uint8, generator=generator).to(device)


def serve_blocks(kind, device, pipe):
    """The owner's process sends its address, and then waits to be ended."""
    transport = open_pool(kind, f"owner-{kind}", filled_pool(device))
    pipe.send(transport.peer)
    pipe.recv()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["tcp", "ucx"])
def test_blocks_arrive_whole_with_their_checksums(kind, monkeypatch):
    if kind == "ucx" and not nixl_package():
        pytest.skip("needs NIXL")
    # `open_pool` replaces this, and monkeypatch will put it back.
    monkeypatch.setattr(tcp, "HostPool", tcp.HostPool)
    kernels = local_kernels(torch.float32)
    context = multiprocessing.get_context("spawn")
    reader_end, owner_end = context.Pipe()
    owner = context.Process(
        target=serve_blocks, args=[kind, kernels.device, owner_end], daemon=True
    )
    owner.start()
    owner_end.close()
    source_blocks = [7, 0, 3]
    target_blocks = [1, 6, 2]
    try:
        source = filled_pool(kernels.device)
        pool = torch.zeros_like(source)
        transport = open_pool(kind, f"reader-{kind}", pool)
        whole_block = range(BLOCK_BYTES)
        spans = plan_reads([(whole_block,)], (whole_block,), source_blocks, target_blocks, 0)[0]
        transport.read(reader_end.recv(), spans).result(60)
        transport.close()
    finally:
        owner.kill()
    assert torch.equal(pool[target_blocks], source[source_blocks])
    assert not pool[[0, 3, 4, 5, 7]].any()
    sent = kernels.checksums(source, torch.tensor(source_blocks, device=kernels.device), 0)
    received = kernels.checksums(pool, torch.tensor(target_blocks, device=kernels.device), 0)
    assert torch.equal(sent, received)
