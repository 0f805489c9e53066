import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("cluster", "protos", "workers")


def test_the_wheel_holds_every_module_under_the_one_import_name(tmp_path):
    source = tmp_path / "source"
    for folder in ("tandem", *FOLDERS):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    expected = {f"tandem/{path.relative_to(source)}" for f in FOLDERS for path in (source / f).rglob("*.*")}
    expected |= {f"tandem/{path.name}" for path in (source / "tandem").glob("*.*")}
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
