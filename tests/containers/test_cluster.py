"""The compose cluster in real containers. `make container-check` runs these, in this order."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.config import Timeouts
from tests.containers.project import Project, docker, inspect
from tests.support.client import random_prompt, transferred_tokens, wait_for
from tests.support.cluster import RealModelClient

pytestmark = pytest.mark.slow

WORKER_MEMORY = 1536 << 20
VARIABLES = {
    "SPLITSERVE_MODEL": "/models/tiny",
    "SPLITSERVE_DTYPE": "float32",
    "SPLITSERVE_LOCAL_PREFILL_TOKENS": "0",
    "WORKER_CPUS": "1",
    "WORKER_MEMORY": str(WORKER_MEMORY),
}
UP = ["up", "--build", "--scale=decode=2"]
START_SECONDS = 180
# An answer of this length is still under way when a `docker` command has done its work.
LONG_ANSWER_TOKENS = 1200


@pytest.fixture(scope="module")
def project(checkpoints, tmp_path_factory):
    model = checkpoints["v3"]
    for path in (model, *model.iterdir()):
        path.chmod(0o755)
    with Project(tmp_path_factory.mktemp("compose"), VARIABLES) as running:
        running.compose(*UP, "--no-start")
        running.compose("cp", model, "prefill:/models/tiny")
        running.compose(*UP, "--wait", f"--wait-timeout={START_SECONDS}")
        yield running


@pytest.fixture
def client(project, checkpoints):
    gateway = RealModelClient(project.open_tunnel(), checkpoints["v3"])
    wait_until_whole(gateway)
    return gateway


def wait_until_whole(client):
    def states():
        return [worker["state"] for worker in client.status().get("workers", [])]

    wait_for(lambda: states() == ["ready"] * 3, START_SECONDS)


def hand_off(client, seed):
    reply = client.matches(random_prompt(97, seed))
    assert transferred_tokens(reply) == 96
    return reply


def stream_through(client, action):
    """Acts early in a long answer, which must still be whole and match transformers."""
    prompt = random_prompt(40, action.__name__)
    reply = client.stream(
        prompt, lambda event_count: event_count == 5 and action(), max_tokens=LONG_ANSWER_TOKENS
    )
    assert reply["usage"]["completion_tokens"] == LONG_ANSWER_TOKENS
    client.check_logprobs(prompt, reply)
    return reply


def test_an_answer_matches_transformers(client):
    print(f"\n    lane {hand_off(client, 'first')['splitserve']['transport']}")


def test_all_services_run_one_image_as_a_user_on_a_read_only_root_with_no_source(project):
    containers = project.containers("router", "gateway", "prefill", "decode")
    assert len({inspect(container)["Image"] for container in containers}) == 1
    for container in containers:
        assert docker("exec", container, "id", "-u") == "1000"
        assert inspect(container)["HostConfig"]["ReadonlyRootfs"]
    assert "src" not in docker("exec", containers[0], "ls", "/").split()


def test_doctor_passes_beside_rdma_cores_providers(project):
    findings = project.compose("run", "--rm", "--no-deps", "-T", "prefill", "doctor")
    assert "ok    transport" in findings


def test_workers_size_themselves_by_their_own_limits(project, client):
    """A CPU worker's cache is a quarter of the memory that it has left."""
    for worker in client.status()["workers"]:
        (rank,) = worker["ranks"]
        assert WORKER_MEMORY / 8 < rank["kv_bytes"] < WORKER_MEMORY / 4
    cores = "from splitserve.worker.host import usable_cores; print(usable_cores())"
    for container in project.containers("prefill", "decode"):
        assert docker("exec", container, "python", "-c", cores) == "1"
        assert inspect(container)["RestartCount"] == 0


def test_a_stream_survives_docker_kill_of_its_decode_container(project, client):
    containers = project.containers("decode")

    def log_of(container):
        return subprocess.run(["docker", "logs", container], capture_output=True, text=True).stderr

    logs = {container: log_of(container) for container in containers}

    def kill_its_container():
        (busy,) = [worker for worker in client.workers("decode") if worker["booked_requests"]]
        docker("kill", *(container for container in containers if busy["id"] in logs[container]))

    assert stream_through(client, kill_its_container)["splitserve"]["failovers"] == 1
    docker("start", *containers)


def test_requests_survive_a_prefill_that_is_cut_from_the_network(project, client):
    (prefill,) = project.containers("prefill")

    def cut_prefill():
        docker("network", "disconnect", project.network, prefill)
        assert transferred_tokens(client.matches(random_prompt(97, "during the cut"))) == 0

    stream_through(client, cut_prefill)
    docker("network", "connect", project.network, prefill)
    wait_until_whole(client)
    # The decode workers may connect to prefill again a second later than the router does.
    time.sleep(2 * Timeouts().reconnect)
    for seed in range(2):
        hand_off(client, f"after the cut {seed}")


def test_a_stream_survives_a_router_that_is_recreated_at_a_new_address(project, client):
    (router,) = project.containers("router")
    old_address = project.address_of(router)
    squatter = f"{project.name}-squatter"

    def recreate_router():
        docker("rm", "--force", router)
        # Another container takes the old address first.
        flags = ["--detach", f"--name={squatter}", f"--network={project.network}"]
        docker("run", *flags, "--entrypoint=sleep", "splitserve:cpu", "600")
        project.compose("up", "--detach", "--no-deps", "router")

    try:
        assert stream_through(client, recreate_router)["splitserve"]["failovers"] == 1
        assert project.address_of(*project.containers("router")) != old_address
    finally:
        subprocess.run(["docker", "rm", "--force", squatter], capture_output=True)
    wait_until_whole(client)
    hand_off(client, "new router")


def test_compose_stop_drains_and_every_service_exits_cleanly(project, client):
    stops = []
    with ThreadPoolExecutor() as threads:

        def stop():
            stops.append(threads.submit(project.compose, "stop"))

        assert stream_through(client, stop)["splitserve"]["failovers"] == 0
    stops[0].result()
    assert {inspect(each)["State"]["ExitCode"] for each in project.containers()} == {0}
