import json
import os
import subprocess
import sys
from pathlib import Path

LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
HERE = Path(__file__).parent


def launch(script, folder, size, cases):
    """What each rank saw of each case. Rank 1 dies in the last."""
    path = os.pathsep.join(filter(None, [str(HERE.parents[2]), os.environ.get("PYTHONPATH")]))
    shared = os.environ | LOCAL | {"PYTHONPATH": path, "MASTER_ADDR": "127.0.0.1"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))
    processes = [
        subprocess.Popen(
            [sys.executable, HERE / script, folder, str(size), *cases],
            env=shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        )
        for rank in range(size)
    ]
    try:
        codes = [process.wait(240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [9 * (rank == 1) for rank in range(size)]
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return {case: [report[case] for report in reports if case in report] for case in cases}


def torchrun(*words):
    store = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    argv = [sys.executable, "-m", "torch.distributed.run", *store, "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*argv, "-m", "pintune", *words], env=os.environ | LOCAL, capture_output=True, timeout=240
    )
