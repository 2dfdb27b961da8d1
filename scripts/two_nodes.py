"""Runs two torchrun nodes in two network namespaces, kills one in mid-epoch, and checks the end against a calm run.

It needs Linux, root and iproute2: python scripts/two_nodes.py
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from soak import outcome
from torch import nn

import canter
from canter.demo import digits

NODES = [f"canter{os.getpid()}{side}" for side in "ab"]
ADDRESSES = ["10.231.0.1", "10.231.0.2"]  # they exist only inside the two namespaces


class Pause(canter.Hook):
    """Waits to be killed at step 40, once."""

    every = 40

    def __init__(self, flag):
        self.flag = flag

    def on_step(self, trainer, event):
        if trainer.rank == 1 and not self.flag.exists():
            self.flag.write_text(str(os.getpid()))
            time.sleep(60)


def train(folder, flag):
    x, y = digits()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    optimizer, run = torch.optim.Adam(model.parameters()), canter.Run(folder, every=7)
    trainer = canter.Trainer(model, F.cross_entropy, optimizer, hooks=[Pause(flag)], run_dir=run, device="cpu")
    trainer.fit((x[:1500], y[:1500]), (x[1500:], y[1500:]), epochs=4, batch_size=64)


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


def launch(folder, flag, port):
    common = ["--nnodes=2", "--nproc-per-node=1", f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
    return [
        subprocess.Popen(
            [
                "ip",
                "netns",
                "exec",
                node,
                sys.executable,
                "-m",
                "torch.distributed.run",
                *common,
                f"--node-rank={rank}",
                __file__,
                folder,
                flag,
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, node in enumerate(NODES)
    ]


def main():
    with tempfile.TemporaryDirectory() as root:
        killed, calm, flag = Path(root, "killed"), Path(root, "calm"), Path(root, "flag")
        try:
            for node in NODES:
                ip(f"netns add {node}")
            ip(f"link add wire netns {NODES[0]} type veth peer name wire netns {NODES[1]}")
            for node, address in zip(NODES, ADDRESSES):
                for line in (f"addr add {address}/30 dev wire", "link set wire up", "link set lo up"):
                    ip(f"-n {node} {line}")

            first, second = launch(killed, flag, 29500)
            while not (flag.exists() and flag.read_text()):
                assert first.poll() is None, first.stderr.read()
                time.sleep(0.1)
            second.kill()
            os.kill(int(flag.read_text()), signal.SIGKILL)
            began, errors = time.monotonic(), first.communicate(timeout=120)[1]
            assert first.returncode and "PeerError" in errors, errors
            print(f"Node 1 was killed at step 40. Node 0 failed with PeerError {time.monotonic() - began:.1f} s later.")
            for port, folder in enumerate((killed, calm), 29501):
                for process in launch(folder, flag, port):
                    errors = process.communicate(timeout=300)[1]
                    assert process.returncode == 0, errors
        finally:
            for node in NODES:
                subprocess.run(["ip", "netns", "delete", node], check=False)
        assert outcome(killed) == outcome(calm), "the killed run ended differently"
        print("The restarted run has the same weights, best weights and history as the calm one.")


if __name__ == "__main__":
    train(Path(sys.argv[1]), Path(sys.argv[2])) if len(sys.argv) > 1 else main()
