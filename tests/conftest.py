import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import material
import numpy as np
import pytest
from hypothesis import settings

import scoreguard
from scoreguard.cli.main import main

# Keeps the Ray clusters that tests start on loopback.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The digits model as a user's model file, and images for it."""
    import torch

    folder = tmp_path_factory.mktemp("files")
    torch.save(material.network(), folder / "network.pt")
    (folder / "model.py").write_text(
        "import pathlib, torch\n"
        "CLASSES = 'zero one two three four five six seven eight nine'.split()\n"
        "def build():\n"
        "    path = pathlib.Path(__file__).with_name('network.pt')\n"
        "    return torch.load(path, weights_only=False)\n"
    )
    images, labels = material.digits()
    np.savez(folder / "fit.npz", images=images[:600], labels=labels[:600])
    np.savez(folder / "new.npz", images=images[600:], labels=labels[600:])
    return SimpleNamespace(
        model=f"{folder}/model.py:build", fit=folder / "fit.npz", new=folder / "new.npz"
    )


@pytest.fixture(scope="session")
def run(files, tmp_path_factory):
    """The folder of a default fit on the first 600 digits."""
    out = tmp_path_factory.mktemp("run")
    scoreguard.fit(files.model, files.fit, out=out)
    return out


@pytest.fixture(scope="session")
def guard(run, files):
    return scoreguard.load(run / "detector.safetensors", files.model)


@pytest.fixture(scope="session")
def mixed():
    """Forty clean and then forty attacked images, which `guard` has not seen."""
    images, labels = (part[600:700] for part in material.digits())
    result = scoreguard.attacks.DDN(steps=12)(material.network(), images, labels)
    return np.concatenate([images[:40], result.images[result.success][:40]])


@pytest.fixture(scope="session")
def detector():
    return scoreguard.Detector.fit(*material.scores(400))


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def valkey(tmp_path):
    """A real server on loopback that keeps nothing on disk, with `url`, `stop` and `start`."""
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not (program or os.environ.get("SCOREGUARD_REQUIRE_VALKEY")):
        pytest.skip("needs valkey-server or redis-server")
    from valkey import ConnectionError, Valkey

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = SimpleNamespace(url=f"valkey://127.0.0.1:{port}", client=Valkey("127.0.0.1", port))

    def start():
        words = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        server.process = subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL)
        while server.process.poll() is None:
            with suppress(ConnectionError):
                return server.client.ping()
            time.sleep(0.02)
        pytest.fail(f"{program} did not start")

    def stop():
        server.process.kill()
        server.process.wait()

    server.start, server.stop = start, stop
    start()
    yield server
    stop()
