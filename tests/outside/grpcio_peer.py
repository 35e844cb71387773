"""A scripted grpcio server and grpcio's own client, driven by lines of JSON on standard input."""

import faulthandler
import json
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

Json = dict[str, Any]


class Scripted(grpc.GenericRpcHandler):
    """Plays the steps in a call's `script` header, one for each attempt. The last step repeats."""

    def __init__(self) -> None:
        self.seen: defaultdict[str, list[Json]] = defaultdict(list)

    def service(self, _: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        return grpc.stream_unary_rpc_method_handler(self.play)

    def play(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        metadata = dict(context.invocation_metadata())
        attempts = self.seen[metadata["call"]]
        attempts.append({
            "at": time.monotonic(),
            "time_left": context.time_remaining(),
            "same": {
                "previous_attempts": metadata.get("grpc-previous-rpc-attempts"),
                "script": metadata["script"],
                "messages": [list(message) for message in messages],
            },
        })
        steps = metadata["script"].split(",")
        code, _, option = steps[min(len(attempts), len(steps)) - 1].partition("+")
        if option == "headers":
            context.send_initial_metadata([("early", "yes")])
        elif option == "stall":
            ended = threading.Event()
            context.add_callback(ended.set)
            ended.wait(10)
        elif option:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", option)])
        if code != "OK":
            context.abort(grpc.StatusCode[code], "scripted")
        return b""


def run_client(port: int, order: Json) -> list[int]:
    """Makes each call in turn on one fresh channel, and returns their status codes."""
    # Throttling is kept by server name, so each run spells the name its own way.
    target = f"ipv4:///127.0.0.1:{port}?run={order['run']}"
    options = [("grpc.service_config", json.dumps(order["config"])), ("grpc.enable_http_proxy", 0)]
    codes = []
    with grpc.insecure_channel(target, options) as channel:
        for call in order["calls"]:
            metadata = [("call", call["call"]), ("script", call["script"])]
            messages = [bytes(message) for message in call["messages"]]
            try:
                if len(messages) == 1:
                    channel.unary_unary(call["path"])(messages[0], call["timeout"], metadata)
                else:
                    channel.stream_unary(call["path"])(iter(messages), call["timeout"], metadata)
                codes.append(0)
            except grpc.RpcError as error:
                codes.append(error.code().value[0])
    return codes


def main() -> None:
    faulthandler.dump_traceback_later(60, exit=True)  # A hang fails the test.
    scripted = Scripted()
    server = grpc.server(ThreadPoolExecutor(4), handlers=[scripted])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    for line in sys.stdin:
        order = json.loads(line)
        print(json.dumps(scripted.seen[order["seen"]] if "seen" in order else run_client(port, order)), flush=True)


main()
