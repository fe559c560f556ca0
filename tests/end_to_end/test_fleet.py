"""Real processes through a rolling update and a switch of roles, with probes and traces."""

import contextlib
from pathlib import Path

import httpx
import psutil
import pytest

from splitserve.checkpoint.folder import open_checkpoint
from tests.support.checkpoints import make_checkpoint
from tests.support.client import (
    random_prompt,
    series_in,
    steady_load,
    token_ids,
    transferred_tokens,
    wait_for,
    wait_for_more,
)
from tests.support.cluster import Cluster, RealModelClient, Service, run
from tests.support.collector import Collector, check_connected
from tests.support.site import free_port

pytestmark = pytest.mark.full

FLAGS = ["--dtype=float32", "--kv-cache-tokens=4096", "--max-model-len=1024", "--threads=1"]


def probe(port, path):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False)


def test_a_rolling_update_to_other_weights(checkpoints, tmp_path):
    models = [checkpoints["v3"], make_checkpoint(tmp_path / "new", "v3", seed=1)]
    routers = [f"localhost:{free_port()}" for _ in models]
    ports = {name: free_port() for name in ("gateway", "router", "decode")}
    with contextlib.ExitStack() as stack:

        def start(name, *arguments, has_probes=False):
            flags = [f"--metrics-port={ports[name]}"] if has_probes else []
            return stack.enter_context(Service(tmp_path, name, *arguments, *flags))

        def start_cluster(index, has_probes):
            port_flag = f"--grpc-port={routers[index].rpartition(':')[2]}"
            router = start("router", port_flag, "--served-model-name=tiny", has_probes=has_probes)
            arguments = [models[index], *FLAGS, f"--router={routers[index]}"]
            return router, start("decode", *arguments, has_probes=has_probes)

        gateway = start("gateway", "--port=0", f"--router={','.join(routers)}", has_probes=True)
        old_services = start_cluster(0, has_probes=False)
        judges = {
            open_checkpoint(model).fingerprint: RealModelClient(gateway.address, model)
            for model in models
        }
        old, new = judges
        client = judges[old]
        wait_for(lambda: client.http.get("/health").is_success, 120)

        def send(number):
            prompt = random_prompt(30, number % 8)
            return prompt, client.stream(prompt, model="tiny", max_tokens=30)

        with steady_load(send, clients=2) as results:
            router, decode = start_cluster(1, has_probes=True)
            router.expect("Ready at")
            assert probe(ports["router"], "/live").status_code == 200
            assert probe(ports["router"], "/health").status_code == 503
            decode.expect("Ready at")
            wait_for(lambda: results[-1][1]["system_fingerprint"] == new)
            for service in old_services:
                service.process.terminate()
            assert [service.process.wait(30) for service in old_services] == [0, 0]
            wait_for_more(results, 6)

        # Most answers repeat an earlier one, and the judge is slow.
        distinct = {
            (*prompt, reply["system_fingerprint"], *token_ids(reply)): (prompt, reply)
            for prompt, reply in results
        }
        for prompt, reply in distinct.values():
            assert reply["usage"]["completion_tokens"] == 30
            judges[reply["system_fingerprint"]].check_logprobs(prompt, reply)
        assert [results[at][1]["system_fingerprint"] for at in (0, -1)] == [old, new]

        for port in ports.values():
            assert probe(port, "/health").status_code == 200
            text = probe(port, "/metrics").text
            assert series_in(text, "process_resident_memory_bytes")[0] > 0
            assert len(series_in(text, "vllm:num_requests_waiting")) == 1

        stranger = run("decode", models[1], *FLAGS, "--quantization=int8", f"--router={routers[1]}")
        assert "in quantization (int8 against unset)" in stranger.stderr


def test_workers_of_several_ranks_swap_roles_during_a_traced_answer(checkpoints, tmp_path):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    with Collector() as collector:
        flags = [*FLAGS, "--prefill=dp=2", f"--otlp-traces-endpoint={collector.grpc_endpoint}"]
        with Cluster(tmp_path, checkpoints["v3"], *flags) as cluster:
            prefill, decode = (worker["id"] for worker in cluster.status()["workers"])

            def swap_roles(count):
                if count == 3:
                    cluster.set_role(prefill, "decode").raise_for_status()
                    cluster.set_role(decode, "prefill").raise_for_status()
                    cluster.end_fault("slow-steps")

            prompt = random_prompt(90, "swap")
            cluster.http.headers["traceparent"] = f"00-{trace_id}-00f067aa0ba902b7-01"
            with cluster.slow_steps():
                reply = cluster.stream(prompt, swap_roles, max_tokens=120)
            del cluster.http.headers["traceparent"]
            cluster.check_logprobs(prompt, reply)
            assert reply["splitserve"]["decode_worker"] == prefill
            after = cluster.matches(random_prompt(70, "after"))
            assert (after["splitserve"]["prefill_worker"], transferred_tokens(after)) == (
                decode,
                69,
            )
            names = {"gateway", "router", "failover", "prefill", "transfer", "decode"}
            wait_for(lambda: {span.name for span in collector.spans(trace_id)} == names)
    check_connected(collector.spans(trace_id), "00f067aa0ba902b7")


def test_workers_hold_one_copy_of_the_weights_and_a_prefill_worker_can_decode(
    checkpoints, tmp_path
):
    folder = tmp_path / "weights"
    with Cluster(tmp_path, checkpoints["v3"], *FLAGS, f"--weight-cache={folder}") as cluster:
        workers = cluster.status()["workers"]
        cluster.matches(random_prompt(70, "shared"))
        (file,) = folder.glob("*.splitserve-weights")
        mappings = [
            mapping
            for worker in workers
            for mapping in psutil.Process(worker["pids"][0]).memory_maps()
            if Path(mapping.path) == file
        ]
        size = file.stat().st_size
        assert len(mappings) == 2
        assert 0.99 * size < sum(mapping.pss for mapping in mappings) < 1.01 * size
        assert size > 0.95 * workers[0]["ranks"][0]["weight_bytes"]

        for worker, role in zip(workers, ("decode", "prefill"), strict=True):
            cluster.set_role(worker["id"], role).raise_for_status()
        reply = cluster.matches(random_prompt(70, "swapped"), max_tokens=20)
        assert reply["splitserve"]["decode_worker"] == workers[0]["id"]
