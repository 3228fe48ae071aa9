"""Sending a request to the one endpoint that its caller names."""

from ipaddress import ip_address

from epp.api import Endpoints, Plugin, Rejected, Request, Response

PIN_HEADER = "x-llm-d-pin-host-port"


class EndpointPinScreener(Plugin):
    """Send a request only to the endpoint whose ip:port is in x-llm-d-pin-host-port."""

    _screens_out = f"not the one that {PIN_HEADER} names"

    def screen(self, request: Request, endpoints: Endpoints) -> Endpoints:
        pin = request.headers.get(PIN_HEADER, "").strip()
        if not pin:
            return endpoints
        place = _host_and_port(pin)
        # The pool, not the candidates: an ejected endpoint may yet be offered as a last resort.
        if all((e.host, e.port) != place for e in self.host.endpoints):
            message = f"{PIN_HEADER} is not the ip:port of an endpoint in the pool"
            raise Rejected(503, message, "rejected-no-endpoints")
        return [e for e in endpoints if (e.host, e.port) == place][:1]

    def on_routed(self, request: Request, response: Response) -> None:
        if PIN_HEADER in request.headers:
            request.remove_headers += (PIN_HEADER,)


def _host_and_port(address: str) -> tuple[str, int] | None:
    """As `Endpoint` spells them. None if it is not `ip:port`."""
    host, _, port = address.rpartition(":")
    try:
        return ip_address(host.strip("[]")).compressed, int(port)
    except ValueError:
        return None
