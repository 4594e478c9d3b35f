"""One rank of PyTorch's DistributedDataParallel over gloo."""

import json
import os
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from benchmarks.peers.settings import CLASSES, LEARNING_RATE, Trial, measure


class ResponseNormalization(nn.Module):
    """The band-matrix form that the Keras model uses, which is faster than nn.LocalResponseNorm."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        numbers = torch.arange(channels)
        self.band = 1e-4 * ((numbers[:, None] - numbers).abs() <= 2).float()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        rows = images.permute(0, 2, 3, 1)
        root = torch.rsqrt(rows.square() @ self.band + 2)
        return (rows * root * root.sqrt()).permute(0, 3, 1, 2)


def alexnet() -> nn.Module:
    def convolution(*sizes: int, **options: int) -> list[nn.Module]:
        return [nn.Conv2d(*sizes, **options), nn.ReLU(inplace=True)]  # type: ignore[arg-type]

    return nn.Sequential(
        *[*convolution(3, 96, 11, stride=4), ResponseNormalization(96), nn.MaxPool2d(3, 2)],
        *[*convolution(96, 256, 5, padding=2, groups=2), ResponseNormalization(256), nn.MaxPool2d(3, 2)],
        *convolution(256, 384, 3, padding=1),
        *convolution(384, 384, 3, padding=1, groups=2),
        *[*convolution(384, 256, 3, padding=1, groups=2), nn.MaxPool2d(3, 2), nn.Flatten()],
        *[nn.Linear(9216, 4096), nn.ReLU(inplace=True), nn.Dropout()],
        *[nn.Linear(4096, 4096), nn.ReLU(inplace=True), nn.Dropout()],
        nn.Linear(4096, CLASSES),
    )


def _work(trial: Trial) -> tuple[nn.Module, Any, Any]:
    """A model, its inputs, and a loss. AlexNet is native; the others are the Keras models on Keras's torch backend."""
    rows = trial.batch_size // trial.workers
    labels = torch.randint(CLASSES, (rows,))
    if trial.work == "alexnet":
        images = torch.rand(rows, 3, 227, 227).contiguous(memory_format=torch.channels_last)
        model = alexnet().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model, ((images,), {}), lambda outputs: nn.functional.cross_entropy(outputs, labels)
    os.environ["KERAS_BACKEND"] = "torch"
    from benchmarks.peers.works import build, random_batch

    model = build(trial.work)
    inputs = random_batch(model, rows)[0]
    inputs = torch.from_numpy(inputs) if isinstance(inputs, np.ndarray) else [torch.from_numpy(x) for x in inputs]
    return (
        model,
        ((inputs,), {"training": True}),
        lambda outputs: nn.functional.nll_loss((outputs + 1e-7).log(), labels),
    )


def main(trial: Trial) -> None:
    config = json.loads(os.environ["TF_CONFIG"])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    first = config["cluster"]["worker"][0]
    distributed.init_process_group("gloo", f"tcp://{first}", world_size=trial.workers, rank=config["task"]["index"])
    model, (arguments, options), loss = _work(trial)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, LEARNING_RATE, trial.momentum, fused=True)

    def run_steps(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            loss(parallel(*arguments, **options)).backward()
            optimizer.step()

    def agree(count: int) -> int:
        distributed.broadcast(shared := torch.tensor(count), 0)
        return int(shared)

    measure(trial, run_steps, agree)


if __name__ == "__main__":
    main(Trial.from_arguments())
