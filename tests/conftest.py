import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.stack import Stack

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# No test, and no process that one starts, may find the cluster or collector of whoever runs it.
for name in list(os.environ):
    if name.startswith(("KUBERNETES_", "OTEL_")) or name in ("NAMESPACE", "POD_NAME"):
        del os.environ[name]
os.environ["KUBECONFIG"] = os.environ["EPP_SERVICE_ACCOUNT_DIR"] = "/nonexistent"


@pytest.fixture
async def stack(tmp_path):
    """In lean mode."""
    async with Stack(tmp_path) as made:
        yield made


@pytest.fixture(params=["lean", "full-duplex"])
async def either_stack(request, tmp_path):
    async with Stack(tmp_path, request.param == "full-duplex") as made:
        yield made
