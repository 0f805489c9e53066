import tomllib

import pytest
from packaging.requirements import Requirement

from scripts.try_floors import ROOT, floors

PYPROJECT = (ROOT / "pyproject.toml").read_text()


def test_each_dependency_is_pinned_to_its_lower_bound_and_must_have_one():
    listed = """project.dependencies = ["ray[default]>=2.61,<2.62", "a-b>=1; os_name == 'posix'"]"""
    assert floors(listed) == ["ray[default]==2.61", "a-b==1; os_name == 'posix'"]
    with pytest.raises(ValueError, match="'numpy<3' must start with a lower bound"):
        floors('project.dependencies = ["numpy<3"]')
    assert floors(PYPROJECT)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("prometheus-client", "0.21.1"),  # lacks a name that the gateway imports
        ("huggingface-hub", "1.21.0"),  # takes half a download for a whole one
        ("jinja2", "3.1.5"),  # a template can leave its sandbox
        ("rich", "14.0.0"),  # prints a blank line for a progress bar that is off
        ("ray", "2.62.0"),  # not tried: `ray_internals.py` uses private names
    ],
)
def test_a_version_that_is_known_to_fail_or_was_not_tried_is_excluded(name, version):
    listed = map(Requirement, tomllib.loads(PYPROJECT)["project"]["dependencies"])
    assert version not in next(each for each in listed if each.name == name).specifier
