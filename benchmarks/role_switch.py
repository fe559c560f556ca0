"""Times switches of a worker's role under load, on the `bench` model. See docs/fleet.md."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from servers import WARM_UP, folder_parser, run_workload, serving, splitserve_command

from splitserve.bench.workloads import Workload

LOAD = Workload(requests=16, concurrency=16, input_len=128, output_len=256)
POLL_SECONDS = 0.05


def decode_workers(http: httpx.Client) -> dict[str, int]:
    """The answers that each has."""
    workers = http.get("/status").json()["workers"]
    return {each["id"]: each["running"] for each in workers if each["role"] == "decode"}


def switch_there_and_back(http: httpx.Client) -> str:
    while sum(decode_workers(http).values()) < LOAD.concurrency:
        time.sleep(POLL_SECONDS)
    worker, answers = max(decode_workers(http).items(), key=lambda item: item[1])

    began_at = time.monotonic()
    http.post(f"/workers/{worker}/role/prefill").raise_for_status()
    while sum(decode_workers(http).values()) < LOAD.concurrency:
        time.sleep(POLL_SECONDS)
    moved_at = time.monotonic()
    http.post(f"/workers/{worker}/role/decode").raise_for_status()
    return (
        f"To prefill, until its {answers} answers ran elsewhere: {moved_at - began_at:.2f} s. "
        f"Back to decode: {time.monotonic() - moved_at:.2f} s."
    )


def main() -> None:
    options = folder_parser(__doc__).parse_args()
    command = [*splitserve_command(options.folder), "--decode=tp=1", "--decode=tp=1"]
    with (
        (options.folder / "servers.log").open("w") as log,
        serving(command, log) as url,
        httpx.Client(base_url=url, trust_env=False) as http,
        ThreadPoolExecutor(1) as thread,
    ):
        run_workload(url, "warm-up", WARM_UP)
        for _ in range(options.rounds):
            load = thread.submit(run_workload, url, "load", LOAD)
            print(switch_there_and_back(http))
            run = load.result()
            print(f"{run['failed']} failed. The longest gap: {run['token_gap_ms']['max']:,.0f} ms.")


if __name__ == "__main__":
    main()
