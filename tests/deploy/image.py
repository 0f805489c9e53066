"""deploy/Dockerfile without a container engine: each stage is a folder around this machine's /usr.

Its apt-get steps are left out, and this machine's Python stands in for the base image's.
"""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.hosts import PROJECT, boxed, make_root
from tests.deploy.tools import CHECKOUT, run


@dataclass
class Image:
    root: Path
    env: dict = field(default_factory=dict)
    read: dict = field(default_factory=dict)  # folders of this machine that stand in for the image's
    user: tuple = (0, 0)
    cwd: str = "/"


def stages():
    """Each stage's name, with its instructions as (verb, rest)."""
    lines = (CHECKOUT / "deploy/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    found, steps = {}, []
    for verb, rest in (line.split(None, 1) for line in lines if line.strip() and not line.startswith("#")):
        if verb == "FROM":
            steps = found[rest.partition(" AS ")[2] or "final"] = []
        else:
            steps.append((verb, rest))
    return found


def context():
    """The paths that .dockerignore lets into a build."""
    lines = (CHECKOUT / ".dockerignore").read_text().splitlines()
    assert "*" in lines
    return [line[1:] for line in lines if line.startswith("!") and (CHECKOUT / line[1:]).exists()]


def copy_checkout(paths, target):
    shutil.rmtree(target, ignore_errors=True)
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    for path in paths:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        if (CHECKOUT / path).is_dir():
            shutil.copytree(CHECKOUT / path, target / path, symlinks=True, ignore=litter, dirs_exist_ok=True)
        else:
            shutil.copy(CHECKOUT / path, target / path)


def build(folder, wheels=None):
    """The image. Without `wheels` to install from, its environment is $DEPLOY_VENV, or else the running one."""
    for name, steps in stages().items():
        if name == "final" or wheels:
            shutil.rmtree(folder / name, ignore_errors=True)
            image = Image(make_root(folder / name))
            for verb, rest in steps:
                _follow(image, verb, rest, wheels)
    return image


def _follow(image, verb, rest, wheels):
    match verb, rest.split():
        case "RUN", ["apt-get", *_]:
            pass
        case "RUN", _:
            pip = {"PYTHON": str(Path(sys.executable).resolve()), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}
            read = {"/wheels": wheels} if wheels else {}
            run(*boxed(image.root, ["sh", "-c", rest], env=pip | image.env, read=read))
        case "COPY", [".", target]:
            copy_checkout(context(), image.root / target.lstrip("/"))
        case "COPY", ["--from=build", source, target]:
            built = image.root.with_name("build") / source.lstrip("/") if wheels else os.environ.get("DEPLOY_VENV")
            image.read |= {target: built} if built else {target: sys.prefix, **PROJECT}
        case "ENV", _:
            image.env |= dict(pair.split("=", 1) for pair in shlex.split(rest))
        case "USER", [ids]:
            image.user = tuple(map(int, ids.split(":")))
        case "WORKDIR", [path]:
            image.cwd = path
        case _:
            assert verb in ("ARG", "EXPOSE", "ENTRYPOINT", "CMD"), f"cannot follow {verb} {rest}"
