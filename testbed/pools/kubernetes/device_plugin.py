"""A stand-in for NVIDIA's device plugin: `device_plugin.py SWITCH DEVICE...`.

It advertises the devices as the resource that the file SWITCH names at the time, if any. Like the
real one it answers Allocate with NVIDIA_VISIBLE_DEVICES, which the container runtime acts on. The
protocol's few messages hold nothing but strings and other messages, so they are encoded here and
need no generated code. A device is a card's UUID, or `UUID::N` for one share of a time-sliced card.
"""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc  # type: ignore[import-untyped]

FOLDER = "/var/lib/kubelet/device-plugins"
PAUSE_S = 0.2


def field(number: int, value: bytes | str) -> bytes:
    """Encode one length-delimited protobuf field."""
    data = value.encode() if isinstance(value, str) else value
    head, size = [number << 3 | 2], len(data)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + data


def items(message: bytes) -> Iterator[bytes]:
    """Decode a message that consists of one repeated, length-delimited field."""
    position = 0
    while position < len(message):
        size, shift, more = 0, 0, True
        while more:
            position += 1
            size |= (message[position] & 0x7F) << shift
            shift, more = shift + 7, message[position] > 0x7F
        position += 1 + size
        yield message[position - size : position]


def allocate(request: bytes, _context: object) -> bytes:
    answers = []
    for container in items(request):
        cards = sorted({device.partition(b"::")[0] for device in items(container)})
        variable = field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, b",".join(cards))
        answers.append(field(1, field(1, variable)))
    return b"".join(answers)


def serve(resource: str, switch: Path, devices: list[str]) -> object:
    """Start a server for one resource, and register it."""

    def list_and_watch(_request: bytes, _context: object) -> Iterator[bytes]:
        told = None
        while True:  # the kubelet takes the end of this stream for a dead plugin
            if told != (listed := devices if switch.read_text() == resource else []):
                told = listed
                yield b"".join(field(1, field(1, each) + field(2, "Healthy")) for each in listed)
            time.sleep(PAUSE_S)

    socket = f"{resource.replace('/', '-')}.sock"
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [service])
    server.add_insecure_port(f"unix://{FOLDER}/{socket}")
    server.start()
    with grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock") as kubelet:
        registration = field(1, "v1beta1") + field(2, socket) + field(3, resource)
        kubelet.unary_unary("/v1beta1.Registration/Register")(registration, wait_for_ready=True)
    return server


if __name__ == "__main__":
    servers: dict[str, object] = {}
    while True:
        if (named := Path(sys.argv[1]).read_text()) and named not in servers:
            servers[named] = serve(named, Path(sys.argv[1]), sys.argv[2:])
        time.sleep(PAUSE_S)
