"""Running shards on Ray. Workers get the model and the pixels through Ray's object store."""

import os
import socket
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from scoreguard.errors import ScoreguardError, describe, require
from scoreguard.generation.networks import Networks
from scoreguard.generation.shards import Shard, Work, Workers, score_shard
from scoreguard.images.decode import Frame, Pixels
from scoreguard.models.classifier import Classifier
from scoreguard.models.context import neutral
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.runner import Runner
from scoreguard.scores.table import ScoreTable
from scoreguard.views.observer import Network

RETRIES = 3
"""For a worker that dies. An exception in a shard would only happen again, and is not retried."""

_loaded: dict[str, tuple[Runner, Mapping[str, Network]]] = {}


@contextmanager
def ray_workers(classifier: Classifier, runner: Runner, address: str) -> Iterator[Workers]:
    """`address` is "local" to start Ray on this machine, or a cluster's address to join."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address == "local" or host in ("127.0.0.1", "localhost", "[::1]"):
        # Otherwise Ray swaps loopback for this machine's outward address, and listens there.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = require("ray", "ray")
    is_ours = not ray.is_initialized()
    if is_ours:
        options = {"include_dashboard": False} if address == "local" else {}
        try:
            if host:  # Ray itself would try a wrong address for many minutes.
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray.init(address, logging_level="ERROR", log_to_driver=False, **options)
        except (OSError, ValueError, RuntimeError, OverflowError) as error:
            raise ScoreguardError(f"cannot reach Ray at {address} ({describe(error)})") from error
    try:
        resources = ray.cluster_resources()
        gpus = _gpus(classifier, int(resources.get("GPU", 0)))
        task = ray.remote(num_gpus=min(gpus, 1), num_cpus=1, max_retries=RETRIES, max_calls=0)(
            _score
        )
        model = ray.put(_by_value(ray, classifier, "the model"))
        frame = replace(runner.frame, resize=None)  # Workers get decoded pixels.
        # Twice the slots keeps every worker busy, and bounds the pixels in flight.
        slots = 2 * max(gpus or int(resources.get("CPU", 1)), 1)

        def workers(work: Work, networks: Networks) -> Iterator[tuple[Shard, ScoreTable]]:
            gates = ray.put(_by_value(ray, networks, "the hardened model"))
            setting = (os.urandom(8).hex(), model, gates, frame, runner.output)
            waiting = iter(work)
            running: dict[Any, Shard] = {}
            while True:
                for shard, pixels in islice(waiting, slots - len(running)):
                    running[
                        task.remote(*setting, _by_value(ray, shard, "an attack or a view"), pixels)
                    ] = shard
                if not running:
                    return
                (finished,), _ = ray.wait(list(running))
                try:
                    table = ray.get(finished)
                except ray.exceptions.RayError as error:
                    raise ScoreguardError(
                        f"a shard failed on Ray ({describe(getattr(error, 'cause', error))}); "
                        "the same command resumes from the finished shards"
                    ) from error
                yield running.pop(finished), table

        yield workers
    finally:
        if is_ours:
            ray.shutdown()


def _gpus(classifier: Classifier, present: int) -> int:
    """How many of the cluster's GPUs to use."""
    if classifier.device is None:
        return 0 if isinstance(classifier.network, OnnxNetwork) else present
    if classifier.device.type == "cuda" and not present:
        raise ScoreguardError("the device is cuda, and the Ray cluster has no GPU")
    return present if classifier.device.type == "cuda" else 0


@neutral()
def _score(
    run: str, model: bytes, gates: bytes, frame: Frame, output: str, shard: bytes, pixels: Pixels
) -> ScoreTable:
    """Each worker process builds the networks once, and keeps them for the other shards."""
    loads = require("ray.cloudpickle", "ray").loads
    if run not in _loaded:
        torch.set_num_threads(1)
        _loaded.clear()
        classifier, networks = loads(model), loads(gates)
        for each in filter(None, [classifier, networks.hardened_model]):
            if each.device and each.device.type == "cuda":
                each.device = torch.device("cuda")  # Ray shows each worker its own GPU alone.
        runner = classifier.runner(frame, output=output)
        _loaded[run] = runner, networks.built(runner)
    runner, built = _loaded[run]
    return score_shard(runner, loads(shard), pixels, built)


def _by_value(ray: Any, thing: Any, what: str) -> bytes:
    """Pickle it with the code of the user's own modules, which workers cannot import."""
    installed = tuple(
        {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    )
    own = [
        module
        for name, module in list(sys.modules.items())
        if name.split(".")[0] not in ("scoreguard", "__main__", "__mp_main__")
        and os.path.isabs(file := vars(module).get("__file__") or "")
        and not file.startswith(installed)
        and "-packages" not in file
        and module.__name__ == name
    ]
    try:
        for module in own:
            ray.cloudpickle.register_pickle_by_value(module)
        return bytes(ray.cloudpickle.dumps(thing))
    except Exception as error:  # Pickling runs the user's code.
        raise ScoreguardError(
            f"{what} cannot be sent to Ray workers ({describe(error)})"
        ) from error
    finally:
        for module in own:
            with suppress(ValueError):
                ray.cloudpickle.unregister_pickle_by_value(module)
