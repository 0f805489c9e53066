"""schemathesis, on every route of the OpenAPI document. EXAMPLES sets how many bodies each route gets."""

import pytest

from tests.cluster.api.interop import test_schemathesis_finds_no_server_error

__all__ = ["test_schemathesis_finds_no_server_error"]

pytestmark = pytest.mark.timeout(3600)
