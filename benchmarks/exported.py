"""An exported graph against check, where only onnxruntime and NumPy are installed.

python benchmarks/exported.py [MODEL ...]
"""

import subprocess
import sys

import attackers
import material
import numpy as np
import torch

import scoreguard

RUN = """
import sys, time, numpy, onnxruntime
graph, inputs, outputs = sys.argv[1:]
session, images = onnxruntime.InferenceSession(graph), numpy.load(inputs)
start = time.perf_counter()
batches = numpy.array_split(images, len(images) // 8)
parts = [session.run(["score", "flagged"], {"images": batch}) for batch in batches]
print(time.perf_counter() - start)
numpy.save(outputs, numpy.concatenate(parts, axis=1))
"""

bare = material.WORK / "onnxruntime-only"
if not bare.exists():
    subprocess.run([sys.executable, "-m", "venv", bare], check=True)
    subprocess.run([bare / "bin/pip", "install", "-q", "onnxruntime", "numpy"], check=True)
for name in sys.argv[1:] or ("resnet20", "imagenet"):
    half = 50 if name == "imagenet" else 1000
    attacked = torch.cat([levels for levels, _, _ in attackers.attacked(name).values()]) / 255
    attacked = attacked[np.random.default_rng(0).permutation(len(attacked))[:half]]
    images = torch.cat([material.held_out(name)[0][:half], attacked])
    detector, model = material.default_fit(name) / "detector.safetensors", material.model_name(name)
    graph, inputs, outputs = (material.WORK / f for f in ("guard.onnx", "in.npy", "out.npy"))
    cost = material.command("export", detector, "--model", model, "--out", graph, "--overwrite")
    np.save(inputs, images)
    seconds = float(
        subprocess.check_output([bare / "bin/python", "-c", RUN, graph, inputs, outputs])
    )
    guard, (score, flagged) = scoreguard.load(detector, model), np.load(outputs)
    expected, ours = material.timed(lambda guard=guard, images=images: guard.check(images))
    print(
        f"{name}: {(flagged != expected.flagged).sum()} of {len(images)} verdicts differ, "
        f"and scores by up to {np.abs(score - expected.score).max():.1e}; "
        f"export {cost['seconds']:.0f} s; "
        f"onnxruntime {len(images) / seconds:.1f} a second, check {len(images) / ours:.1f}"
    )
