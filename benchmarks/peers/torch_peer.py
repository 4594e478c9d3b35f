"""One rank of PyTorch's DistributedDataParallel over gloo."""

import json
import os

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from benchmarks.peers.settings import CLASSES, LEARNING_RATE, Trial, measure
from benchmarks.peers.torch_works import build


def main(trial: Trial) -> None:
    config = json.loads(os.environ["TF_CONFIG"])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    first = config["cluster"]["worker"][0]
    distributed.init_process_group("gloo", f"tcp://{first}", world_size=trial.workers, rank=config["task"]["index"])
    model, inputs = build(trial.work, trial.batch_size // trial.workers)
    labels = torch.randint(CLASSES, (len(inputs),))
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    if trial.halved:
        parallel.register_comm_hook(None, fp16_compress_hook)
    # The fused kernel takes no sparse gradients.
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, trial.momentum, fused=trial.work != "recommender")

    def run_steps(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(inputs), labels).backward()
            optimizer.step()

    def agree(count: int) -> int:
        distributed.broadcast(shared := torch.tensor(count), 0)
        return int(shared)

    measure(trial, run_steps, agree)


if __name__ == "__main__":
    main(Trial.from_arguments())
