"""What the Gateway API Inference Extension's conformance suite needs. Not for production."""

from epp.api import Endpoint, Endpoints, Filter, Plugin, Request, Response


class TestingFilter(Filter):
    """Keep the endpoints named in test-epp-endpoint-selection, and none without that header."""

    def filter(self, request: Request, endpoints: Endpoints) -> Endpoints:
        named = {name: e for e in reversed(endpoints) for name in (e.host, e.address)}
        by_host: dict[str, Endpoint] = {}
        for item in request.headers.get("test-epp-endpoint-selection", "").split(","):
            if found := named.get(item.strip()) or named.get(item.strip().strip("[]")):
                by_host.setdefault(found.host, found)
        return list(by_host.values())


class ServedVerifier(Plugin):
    """Tell the client which endpoint answered, in x-conformance-test-served-endpoint."""

    def on_response(self, request: Request, response: Response) -> None:
        served = response.served or "fail: missing destination endpoint served metadata"
        response.set_headers["x-conformance-test-served-endpoint"] = served
