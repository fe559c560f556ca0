"""Compiling for GPUs with none here, and the cache of what was compiled."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import TARGETS
from tests.support.checkpoints import FP8_SETTINGS
from tests.support.cluster import COMMAND, run, wait_for
from tests.support.quantised import int4_settings
from tests.support.r1 import R1

CONFIGS = {
    "r1": R1,
    "v2-lite": {
        "model_type": "deepseek_v2",
        "vocab_size": 102400,
        "hidden_size": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "first_k_dense_replace": 1,
    },
    "v4-flash": {
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "head_dim": 512,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 64,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "q_lora_rank": 1024,
        "qk_rope_head_dim": 64,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "compress_ratios": [0, 0, 4, 128],
        "num_hash_layers": 3,
        "compress_rope_theta": 160000,
        "max_position_embeddings": 1 << 20,
        "swiglu_limit": 10,
        "scoring_func": "sqrtsoftplus",
        "expert_dtype": "fp4",
        "quantization_config": FP8_SETTINGS,
    },
    "qwen-32b": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 5120,
        "num_hidden_layers": 64,
        "intermediate_size": 27648,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
}
CONFIGS["v3.2"] = CONFIGS["r1"] | {
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
CONFIGS["qwen3-30b"] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_hidden_layers": 48,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "max_position_embeddings": 40960,
}
CONFIGS["glm-5"] = CONFIGS["v3.2"] | {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_topk_freq": 4,
    "n_group": 1,
    "topk_group": 1,
}
CONFIGS["kimi-k2.5"] = {
    "model_type": "kimi_k25",
    "text_config": R1 | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1},
    "quantization_config": int4_settings(),
}
DISTINCT_TARGETS = ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"]


def write_config(folder, model):
    path = folder / f"{model}.json"
    path.write_text(json.dumps(CONFIGS[model]))
    return path


def compile_for(folder, model, target, *flags):
    """Compiles a model's variants, checks that each suits the target, and returns the reports."""
    config = str(write_config(folder, model))
    command = [*COMMAND, "kernels", "compile", config, "--target", target, "--json", *flags]
    done = subprocess.run([*command, f"--kernel-cache={folder}/cache"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    kernels = json.loads(done.stdout)["kernels"]
    for kernel in kernels:
        assert kernel["shared_bytes"] <= TARGETS[target].shared_bytes
        assert kernel["registers"]
        assert Path(kernel["binary"]).read_bytes()[:4] == b"\x7fELF"
        if target == "sm_90":
            # Hopper's warp-group instructions take tiles with a side of 64 or more.
            tile = re.search(r" (\d+)x(\d+)", kernel["name"])
            is_large = bool(tile) and max(map(int, tile.groups())) >= 64
            assert ("wgmma" in Path(kernel["assembly"]).read_text()) == is_large, kernel
            assert not kernel["spill_bytes"], kernel
    return kernels


@pytest.mark.full
def test_r1_on_sm_90_fits_uses_wgmma_and_never_spills(tmp_path):
    kernels = compile_for(tmp_path, "r1", "sm_90", "--layout=dp=32")
    assert len({kernel["name"].split()[0] for kernel in kernels}) == 20


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_fp8_compiles_for_cards_with_no_fp8_or_with_another_kind(tmp_path, target):
    smallest = TARGETS[target].tiles.products[0]
    only = f"--only={smallest.m}x{smallest.n}x128"
    assert len(compile_for(tmp_path, "r1", target, "--layout=dp=32", only)) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("target", DISTINCT_TARGETS)
def test_every_variant_of_r1_and_v2_lite(tmp_path, target):
    counts = [
        len(compile_for(tmp_path, model, target, f"--layout={layout}", f"--kv-cache-dtype={cache}"))
        for model, layout in [("r1", "tp=8"), ("v2-lite", "tp=1")]
        for cache in ("auto", "fp8")
    ]
    print(target, counts)


@pytest.mark.slow
@pytest.mark.parametrize("target", DISTINCT_TARGETS)
@pytest.mark.parametrize(
    "model", ["v3.2", "v4-flash", "qwen-32b", "qwen3-30b", "glm-5", "kimi-k2.5"]
)
def test_every_variant_of_the_other_families(tmp_path, model, target):
    print(model, target, len(compile_for(tmp_path, model, target, "--layout=tp=2")))


@pytest.mark.parametrize("quantisation", ["int8", "int4"])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, marks=pytest.mark.full if target == "sm_90" else pytest.mark.slow)
        for target in DISTINCT_TARGETS
    ],
)
def test_the_products_with_integer_weights_compile(tmp_path, target, quantisation):
    flags = [f"--quantization={quantisation}", "--only=matmul"]
    kernels = compile_for(tmp_path, "qwen3-30b", target, *flags)
    assert {kernel["name"].split()[0] for kernel in kernels} == {"matmul", "expert_matmul"}


@pytest.mark.slow
@pytest.mark.parametrize("target", DISTINCT_TARGETS)
def test_a_grouped_query_models_fp8_cache_compiles(tmp_path, target):
    kernels = compile_for(tmp_path, "qwen3-30b", target, "--kv-cache-dtype=fp8", "--only=attention")
    assert any("grouped" in kernel["name"] for kernel in kernels)


def test_an_unknown_target_is_refused_with_the_known_ones(tmp_path):
    done = run("kernels", "compile", write_config(tmp_path, "v2-lite"), "--target=sm_75")
    assert "sm_90, sm_100" in done.stderr


# This program gets four entries from a store, and notes each compile in a file. The victim stops
# itself after writing the first of an entry's files.
RANK_PROGRAM = """
import os, pathlib, signal, sys, time
from splitserve.kernels.gpu.store import KernelStore

folder = pathlib.Path(sys.argv[1])
role = sys.argv[2]
if role == "victim":
    write = pathlib.Path.write_bytes

    def write_and_stop(path, data):
        write(path, data)
        os.kill(os.getpid(), signal.SIGSTOP)

    pathlib.Path.write_bytes = write_and_stop

def compile(name):
    with open(folder / "compiles", "a") as notes:
        notes.write(f"{role} {name}\\n")
    time.sleep(0.05)
    return {"kernel.cubin": name.encode() * 9999, "kernel.json": b"{}"}

(folder / f"started-{os.getpid()}").touch()
for name in "abcd":
    entry = KernelStore(folder / "cache").get(name, lambda: compile(name))
    assert (entry / "kernel.cubin").read_bytes() == name.encode() * 9999
    assert (entry / "kernel.json").exists()
"""


def test_sixteen_ranks_compile_each_kernel_once_despite_a_kill_and_a_damaged_entry(tmp_path):
    def start(role):
        return subprocess.Popen([sys.executable, "-c", RANK_PROGRAM, tmp_path, role])

    store = KernelStore(tmp_path / "cache")
    damaged = store.get("c", lambda: {"kernel.cubin": b"c" * 9999})
    os.truncate(damaged / "kernel.cubin", 100)
    victim = start("victim")
    os.waitpid(victim.pid, os.WUNTRACED)
    ranks = [start("rank") for _ in range(15)]
    wait_for(lambda: len(list(tmp_path.glob("started-*"))) == 16)
    victim.send_signal(signal.SIGKILL)
    assert [rank.wait(60) for rank in ranks] == [0] * 15
    assert victim.wait() == -signal.SIGKILL
    compiles = (tmp_path / "compiles").read_text().splitlines()
    assert compiles == ["victim a", "rank a", "rank b", "rank c", "rank d"]
    assert not list(store.folder.glob("*.partial"))


# This program loads and launches a real kernel. Only Triton's driver is replaced, by one that takes
# the binary and prints what is launched.
LOAD_PROGRAM = """
import pathlib, sys, types, torch, triton
from triton.backends.compiler import GPUTarget
from splitserve.kernels.gpu.compiler import Compiler
from splitserve.kernels.gpu.kernels import TritonKernels
from splitserve.kernels.gpu.launch import KernelLauncher
from splitserve.kernels.gpu.store import KernelStore
from splitserve.kernels.gpu.targets import TARGETS

def launcher(source, metadata):
    def launch(x, y, z, stream, function, packed, meta, enter, leave, *arguments):
        assert len(arguments) == len(source.signature)
        assert function[:4] == b"\\x7fELF"
        print(x, y, z, metadata.name)
    return launch

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    launcher_cls=launcher,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    utils=types.SimpleNamespace(
        load_binary=lambda name, binary, shared, device: (1, binary, 0, 0, 1024),
        get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
    ),
))
store = KernelStore(pathlib.Path(sys.argv[1]))
target = TARGETS["sm_90"]
launch = KernelLauncher(Compiler(target, store).load)
kernels = TritonKernels(target, torch.bfloat16, torch.device("cpu"), launch)
for rows in (1, 16, 33):
    kernels.rms_norm(torch.ones(rows, 64).bfloat16(), torch.ones(64), 1e-6)
print(store.compiled)
"""


@pytest.mark.full
def test_a_real_kernel_loads_from_a_moved_cache_and_is_compiled_again_if_damaged(tmp_path):
    def load(folder):
        """Returns the number of kernels that had to be compiled."""
        command = [sys.executable, "-c", LOAD_PROGRAM, tmp_path / folder]
        env = os.environ | {"TRITON_INTERPRET": "0"}
        *launches, compiled = subprocess.check_output(command, env=env, text=True).splitlines()
        assert launches == [f"{rows} 1 1 rms_norm" for rows in (1, 16, 33)]
        return int(compiled)

    assert load("first") == 1
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert load("moved") == 0
    os.truncate(next(tmp_path.glob("moved/*/kernel.cubin")), 100)
    assert load("moved") == 1


@pytest.mark.full
def test_gpu_check_imports_nothing_that_a_bare_gpu_machine_lacks():
    lacking = ["pydantic", "xxhash", "psutil", "grpc", "google", "transformers", "hypothesis"]
    lacking += ["typer", "rich", "tokenizers", "fastapi", "huggingface_hub", "nixl_cu13"]
    pytest_arguments = ["tests/gpu", "--confcutdir=tests/gpu", "-m", "", "-k", "tcp"]
    # A module that is None in `sys.modules` cannot be imported.
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({lacking}));"
        "import pytest, splitserve.bench.gpu;"
        f"sys.exit(pytest.main({pytest_arguments}))"
    )
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, check=True)
