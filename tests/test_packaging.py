import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("cluster", "protos", "workers")


def test_the_wheel_holds_every_module_even_of_a_new_folder_under_the_one_import_name(tmp_path):
    source = tmp_path / "source"
    for folder in ("tandem", *FOLDERS):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    (source / "workers/unlisted").mkdir()
    (source / "workers/unlisted/__init__.py").touch()
    expected = {f"tandem/{path.relative_to(source)}" for f in FOLDERS for path in (source / f).rglob("*.*")}
    expected |= {str(path.relative_to(source)) for path in (source / "tandem").rglob("*.*")}
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
