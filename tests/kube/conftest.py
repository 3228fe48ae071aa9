import pytest

from tests.support.kube import CRDS, Cluster, Namespace


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real API server with the CRDs, one for each test module. Leave it running."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.start()
        made.install(*CRDS)
        yield made


@pytest.fixture
def kube(cluster):
    """A namespace of this test's own. tests/support/kube.py shows how to use it."""
    return Namespace(cluster)
