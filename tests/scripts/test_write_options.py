from pathlib import Path

from scripts.write_options import source
from tandem.cluster.client import options


def test_the_typed_options_are_those_that_follow_from_the_request():
    assert Path(options.__file__).read_text() == source(), "run: make protos"
