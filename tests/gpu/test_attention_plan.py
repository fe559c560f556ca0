"""How MLA decode deals the keys among programs, read from the plan that its kernel writes."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.local import local_kernels, local_target
from splitserve.kernels.gpu.source import absorbed
from splitserve.kernels.interface import AttentionMetadata
from tests.support.kernels import first_by_default

H100_PROCESSORS = 132


def launches_of(lengths, heads, layers=1):
    """Each launch's kernel, grid and arguments by name. Only the planning kernel really runs."""
    target = replace(local_target(), processors=H100_PROCESSORS)
    real = local_kernels(torch.bfloat16, target)
    launches = []

    def prepare(variant):
        def run(grid, arguments):
            named = dict(zip(variant.kernel.arg_names, arguments, strict=False))
            launches.append((variant.kernel, grid, named))
            if variant.kernel is absorbed.plan_splits:
                real.launch.runner(variant)(grid, arguments)

        return run

    kernels = TritonKernels(target, torch.bfloat16, real.device, KernelLauncher(prepare))
    rows = torch.arange(len(lengths) + 1, dtype=torch.int32, device=real.device)
    metadata = AttentionMetadata(rows[:-1, None], rows, rows[:-1], rows.new_tensor(lengths) - 1)
    q = torch.empty(len(lengths), heads, 576, dtype=torch.bfloat16, device=real.device)
    for cache in q.new_empty(layers, 1, 16, 576):
        kernels.absorbed_attention(*q.split([512, 64], 2), cache, metadata, 0.1)
    return launches


def plan_of(lengths, heads):
    """The plan's rows, and the grids of the kernels that attend and merge."""
    _, (_, grid, arguments), (_, merge_grid, _) = launches_of(lengths, heads)
    return arguments["plan"].tolist(), grid, merge_grid


def keys_of_each_share(plan, lengths):
    cuts = [sum(lengths[:token]) + key for token, key, *_ in plan]
    assert cuts[0] == 0
    assert cuts[-1] == sum(lengths)
    return [end - start for start, end in pairwise(cuts)]


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("long_row", [0, 30, 63])
def test_one_64k_stream_among_63_of_1k_leaves_no_program_much_above_the_mean(heads, long_row):
    lengths = [1024] * 64
    lengths[long_row] = 65536
    plan, (head_tiles, shares, _), _ = plan_of(lengths, heads)
    keys = keys_of_each_share(plan, lengths)
    assert len(keys) == shares
    assert head_tiles * shares > 0.9 * H100_PROCESSORS
    assert max(keys) <= 1.5 * sum(keys) / shares


@first_by_default("queries", [700, 1, 2, 37, 263])
@pytest.mark.parametrize("longest", [3, 200, 100_000])
def test_every_key_has_one_program_and_every_split_context_is_merged(queries, longest):
    lengths = random.Random(queries).choices(range(1, longest), k=queries)
    plan, _, (_, merged_rows, _) = plan_of(lengths, heads=16)
    assert min(keys_of_each_share(plan, lengths)) >= 0

    later_programs = {}
    for program, (token, key, *_) in enumerate(plan):
        if key:
            assert key < lengths[token]
            later_programs.setdefault(token, []).append(program)
    expected = [[token, later[0] - 1, len(later) + 1] for token, later in later_programs.items()]
    assert [row[2:] for row in plan[:merged_rows] if row[4]] == expected


def test_a_step_plans_once_and_its_grids_do_not_depend_on_the_lengths():
    short, long = (launches_of([length] * 4, heads=16, layers=3) for length in (1, 50_000))
    each_layer = [absorbed.absorbed_attention, absorbed.merge_splits]
    assert [kernel for kernel, _, _ in short] == [absorbed.plan_splits, *each_layer * 3]
    assert [grid for _, grid, _ in short] == [grid for _, grid, _ in long]
