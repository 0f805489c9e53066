"""Install the lowest version of every dependency that pyproject.toml allows, and run the tests on those.

    python scripts/try_floors.py FOLDER [ARGUMENTS OF PYTEST...]

FOLDER gets a virtual environment, which a second run brings up to date. Indirect dependencies and the test tools are
the newest that fit, but Triton is the one that goes with torch.
TORCH_INDEX_URL names the index that torch alone comes from.
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def floors(pyproject: str) -> list[str]:
    """Each dependency, pinned to its lower bound. Raises `ValueError` for one that has none."""
    pins = []
    for dependency in tomllib.loads(pyproject)["project"]["dependencies"]:
        if not (found := re.fullmatch(r"([\w.\[\]-]+)>=([\w.]+)[^;]*(;.*)?", dependency)):
            raise ValueError(f"{dependency!r} must start with a lower bound: write NAME>=VERSION")
        pins.append(f"{found[1]}=={found[2]}{found[3] or ''}")
    return pins


def main(folder: Path, arguments: list[str]) -> int:
    pins = floors((ROOT / "pyproject.toml").read_text())
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{folder / 'bin'}{os.pathsep}{environment['PATH']}"
    install = [folder / "bin/pip", "install", "--quiet", "--no-compile"]
    index = ["--index-url", url] if (url := os.environ.get("TORCH_INDEX_URL")) else []
    triton = folder / "triton.txt"
    triton.write_text(re.findall(r"^triton==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0])
    for command in (
        [*install, "--no-deps", *index, *(pin for pin in pins if pin.startswith("torch=="))],
        [*install, *pins, "--constraint", triton, "--editable", ".[dev]", "--editable", "examples/plugin"],
        [folder / "bin/pytest", *arguments],
    ):
        if status := subprocess.run(command, cwd=ROOT, env=environment).returncode:
            return status
    print("Passed on", *pins)
    return 0


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
