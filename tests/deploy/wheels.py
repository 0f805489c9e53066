"""Everything that a node installs, fetched beforehand: test hosts reach no package index."""

import re
import sys
import tomllib

from tests.deploy.tools import CHECKOUT, run


def fetch_wheels(folder):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    constraints = CHECKOUT / "constraints.txt"
    torch = re.search(r"^torch==\S+", constraints.read_text(), re.MULTILINE)[0]
    wanted = [torch, *project["project"]["dependencies"], *project["build-system"]["requires"], "supervisor"]
    stamp, asked = folder / "asked.txt", constraints.read_text() + "\n".join(wanted)
    if not stamp.exists() or stamp.read_text() != asked:
        run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder, "--constraint", constraints, *wanted)
        stamp.write_text(asked)
    return folder
