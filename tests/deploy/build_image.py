"""Follow deploy/Dockerfile with no container engine, into a clean virtual environment. It takes minutes.

    python -m tests.deploy.build_image WORK_FOLDER

It needs root, and what tests/deploy/install-tools installs. It ends by running check_pods.py on what it built.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.deploy.hosts import boxed, require_namespaces
from tests.deploy.image import build
from tests.deploy.tools import CHECKOUT, run
from tests.deploy.wheels import fetch_wheels

PLUGINS = "from importlib.metadata import entry_points; print(*entry_points(group='tandem.logits_processors').names)"


def main(work):
    require_namespaces()
    wheels = fetch_wheels(work / "wheels")
    image = build(work, wheels)

    def inside(*command):
        return run(*boxed(image.root, command, env=image.env, read=image.read, user=image.user, read_only=True))

    assert inside("python", "-c", "import tandem; print(tandem.__file__)").startswith("/opt/tandem/lib/")
    assert "boost" in inside("python", "-c", PLUGINS).split()
    print("The image holds", inside("pip", "list", "--format=freeze").count("\n"), "packages.", flush=True)

    os.environ["DEPLOY_VENV"] = str(image.read["/opt/tandem"])
    status = pytest.main(["-q", str(CHECKOUT / "tests/heavy/check_pods.py")])

    (work / "build/source/deploy/plugins.txt").write_text("")
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}
    run(*boxed(work / "build", ["/source/deploy/install", "/opt/tandem"], env=pip, read={"/wheels": wheels}))
    assert "boost" not in inside("python", "-c", PLUGINS).split()
    print("Taking the plugin off the list and installing again removed it.")
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
