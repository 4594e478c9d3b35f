"""Trains the example manifests on real data, as separate processes, and prints their validation accuracy.

python benchmarks/recipes.py --mnist DIR --fashion-mnist DIR --cifar10 FILE.npz [--only NAME ...]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from layerwise.api.manifest import read_objects

EXAMPLES = Path(__file__).parents[1] / "manifests" / "examples"
# A name, its manifest, its data, and what changes in the manifest.
RUNS: list[tuple[str, str, str, dict[str, dict[str, Any]]]] = [
    ("softmax-mnist", "softmax-mnist", "mnist", {}),
    ("softmax-fashion", "softmax-mnist", "fashion_mnist", {}),
    ("cnn-mnist", "cnn-mnist", "mnist", {}),
    ("cnn-cifar10", "cnn-cifar10", "cifar10", {}),
    (
        "alexnet-cifar10",
        "alexnet-imagenet",
        "cifar10",
        {"training": {"batchSize": 64, "epochs": 2}, "workers": {"replicas": 2}},
    ),
]


def as_jpegs(archive: Path, folder: Path) -> Path:
    with np.load(archive) as arrays:
        for split in ("train", "test"):
            for number, (image, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
                (path := folder / split / str(label.item())).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(path / f"{number}.jpg", quality=95)
    return folder


def train(manifest: str, data: Path, changes: dict[str, dict[str, Any]], folder: Path) -> dict[str, Any]:
    (job,) = read_objects(EXAMPLES / f"{manifest}.yaml")
    spec = job["spec"]
    spec["data"]["path"] = str(as_jpegs(data, folder / "jpegs") if spec["data"]["format"] == "imageFolder" else data)
    for section, fields in changes.items():
        spec[section] |= fields
    (folder / "job.json").write_text(json.dumps(job))
    command = [Path(sys.executable).with_name("layerwise"), "run", folder / "job.json", "--processes", "-o", "json"]
    result: dict[str, Any] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--mnist", "--fashion-mnist", "--cifar10"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=[run[0] for run in RUNS])
    arguments = parser.parse_args()
    for name, manifest, data, changes in RUNS:
        if (path := getattr(arguments, data)) and name in (arguments.only or [name]):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            with tempfile.TemporaryDirectory() as folder:
                result = train(manifest, path.resolve(), changes, Path(folder))
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            scores = ", ".join(f"{key} {value:.4f}" for key, value in result["validation"].items())
            print(f"{name}: {result['steps']} steps, {scores}, {seconds:.0f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main()
