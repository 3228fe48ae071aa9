from tests.kube.conftest import cluster, kube

__all__ = ["cluster", "kube"]
