import socket


def listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


async def test_ext_proc_alone_can_listen_elsewhere(stack):
    backend = await stack.add_backend()
    flags = (f"--endpoints={backend.address}", "--grpc-bind-address=127.0.0.2")
    picker = await stack.start_picker(*flags)
    assert listens("127.0.0.2", picker.grpc_port)
    assert not listens("127.0.0.1", picker.grpc_port)
    assert await picker.serving()
    assert (await picker.get("/metrics")).status == 200
