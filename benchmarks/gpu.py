"""The tests on CUDA, and the benchmarks beside the peers: make gpu"""

import subprocess
import sys

import material
import torch

STEPS = {
    "tests": "-m pytest -q -n 4 --dist loadfile",
    "attack-speed": "benchmarks/attack_speed.py",
    "autoattack-speed": "benchmarks/autoattack_speed.py",
    "fitting": "benchmarks/pipeline_speed.py fitting",
    "check-speed": "benchmarks/check_speed.py --files",
    "serving": "benchmarks/serving.py",
    "detection": "benchmarks/detection.py",
}


def run(title, words):
    """Whether it succeeded. What it printed is in the work folder, beside its JSON figures."""
    with (log := material.WORK / f"{title}.txt").open("w") as file:
        options = {"stdout": file, "stderr": file, "cwd": material.ROOT}
        status = subprocess.call([sys.executable, *words.split()], **options)
    print(f"{title}: {'failed' if status else 'done'}, {log}", flush=True)
    return not status


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device, so nothing was run.")
    material.WORK.mkdir(parents=True, exist_ok=True)
    outcomes = [run(*step) for step in STEPS.items()]
    sys.exit(not all(outcomes))
