"""Install into .venv, and run: python3 tasks.py demo | test | check | benchmark-tools | gpu

Any Python can start this. It looks for the one that .python-version names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
TASKS = {
    "demo": ["scoreguard demo"],
    "test": ["pytest -q -n 2 --dist loadfile"],
    "check": ["ruff check .", "ruff format --check .", "mypy", "lint-imports"],
    "benchmark-tools": [
        "pip install -q -r benchmarks/requirements.txt",
        # These pin old releases of libraries that they do not need here.
        "pip install -q --no-deps adv-lib pyautoattack torchattacks",
    ],
    "gpu": ["python benchmarks/gpu.py"],
}


def run(command, **variables):
    program, *arguments = command.split()
    print(command, flush=True)
    subprocess.run([BIN / program, *arguments], cwd=ROOT, env=os.environ | variables, check=True)


def install(with_tests):
    if not shutil.which("pip", path=BIN):
        # ONNX Runtime and Ray, which the tests need, have no build for a newer Python yet.
        wanted = shutil.which("python" + (ROOT / ".python-version").read_text().strip())
        python = os.environ.get("PYTHON") or wanted or sys.executable
        subprocess.run([python, "-m", "venv", VENV], check=True)
    stamp = VENV / ("installed-test" if with_tests else "installed")
    if not stamp.exists() or stamp.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
        run("pip install -e .[test]" if with_tests else "pip install -e .")
        stamp.touch()


def main(names):
    if not names or not set(names) <= set(TASKS):
        return __doc__
    try:
        install(with_tests=names != ["demo"])
        for name in ["benchmark-tools"] * ("gpu" in names) + names:
            for command in TASKS[name]:
                run(command, **({"OMP_NUM_THREADS": "1"} if name == "test" else {}))
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
