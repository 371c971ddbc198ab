import os
import signal
import socket

import material
import numpy as np
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import scoreguard
from scoreguard.errors import ScoreguardError
from scoreguard.scores.table import ScoreTable

OPTIONS = {"limit": 150, "attacks": "fgsm,ddn:steps=8", "views": ["median"], "audit": False}


@pytest.fixture(scope="module")
def cluster():
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    nodes.add_node(**node)
    yield nodes
    nodes.shutdown()


def sabotaged(files, folder, on_worker):
    """The model, which calls `on_worker` in every pass outside this process."""
    network, driver = scoreguard.Classifier(files.model).network.eval(), os.getpid()

    def model(images):
        if os.getpid() != driver:
            (folder / ray.get_runtime_context().get_node_id()).touch()
            on_worker(images)
        return network(images)

    return model


def test_two_nodes_with_a_worker_killed_equal_a_local_run(cluster, files, tmp_path):
    def die_once(images):
        if images.requires_grad and len(images) > 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "nodes").mkdir()
    model = sabotaged(files, tmp_path / "nodes", die_once)
    scoreguard.fit(model, files.fit, out=tmp_path / "local", **OPTIONS)
    scoreguard.fit(model, files.fit, out=tmp_path / "ray", ray=cluster.address, **OPTIONS)
    assert (tmp_path / "killed").exists()
    assert len(list((tmp_path / "nodes").iterdir())) == 2
    local, remote = (ScoreTable.read(tmp_path / run / "scores.parquet") for run in ("local", "ray"))
    for column in ("source", "attack", "part", "success"):
        np.testing.assert_array_equal(getattr(local, column), getattr(remote, column))
    np.testing.assert_allclose(local.logits, remote.logits, atol=1e-3)


def test_a_model_file_travels_to_the_workers(cluster, files, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return 9 * x[:, 0, 6:10].mean(2)\n"
    )
    model = scoreguard.Classifier(f"{tmp_path}/net.py:Net")
    (tmp_path / "net.py").unlink()
    guard = scoreguard.fit(model, files.fit, use_labels=False, ray=cluster.address, **OPTIONS)
    assert guard.metrics["attacks"]["ddn:steps=8"]["yield"]["rate"] > 0.9


def test_a_users_attack_and_view_travel_to_the_workers(cluster, files, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def invert(model, images, labels):\n    return 1 - images\n"
        "def shade(images):\n    return images**2\n"
    )
    own = {"attacks": f"{tmp_path}/mine.py:invert", "views": f"{tmp_path}/mine.py:shade"}
    local, remote = (
        scoreguard.fit(files.model, files.fit, ray=ray, **OPTIONS | own)
        for ray in (None, cluster.address)
    )
    np.testing.assert_allclose(local.detector.calibration, remote.detector.calibration, atol=1e-2)


def test_a_shard_that_fails_ends_the_run_with_its_cause(cluster, files, tmp_path):
    def fail(_):
        raise ValueError("no licence here")

    with pytest.raises(ScoreguardError, match="no licence here"):
        scoreguard.fit(sabotaged(files, tmp_path, fail), files.fit, ray=cluster.address, **OPTIONS)


def test_a_wrong_address_is_refused(files):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ScoreguardError, match="cannot reach Ray"):
            scoreguard.fit(files.model, files.fit, ray=f"127.0.0.1:{unused.getsockname()[1]}")


def test_workers_follow_the_device(files):
    from scoreguard.generation.ray_workers import _gpus

    model = scoreguard.Classifier(files.model)
    assert _gpus(model, 2) == 2
    assert _gpus(scoreguard.Classifier(files.model, device="cpu"), 2) == 0
    model.device = torch.device("cuda:1")
    with pytest.raises(ScoreguardError, match="no GPU"):
        _gpus(model, 0)


def test_a_hardened_copy_travels_to_the_workers(cluster, files):
    options = {
        "harden": material.training_digits(),
        "harden_steps": 40,
        "texture": False,
        **OPTIONS,
    }
    local, remote = (
        scoreguard.fit(files.model, files.fit, ray=each, **options)
        for each in (None, cluster.address)
    )
    assert "copy" in remote.detector.gates
    np.testing.assert_allclose(remote.detector.calibration, local.detector.calibration, atol=0.05)
