"""A gRPC client inside the test hosts' network, which the tests' own process is not in."""

import json
import subprocess
import sys

from tests.deploy.tools import CHECKOUT

# A rule of the example plugin that visibly changes any model's answer.
BOOST = {"name": "boost", "params_json": json.dumps({"token_id": 100, "factor": 100.0})}


class Refused(Exception):
    """A call's failure, as the name of its gRPC code and its message."""


class Caller:
    def __init__(self, network, address, key, certificate=""):
        self._words = [*network.enter, sys.executable, "-m", "tests.deploy.caller", f"{address}:50051"]
        self._words += [key, str(certificate)]

    def messages(self, method, **request):
        with subprocess.Popen(
            [*self._words, method, json.dumps(request)], stdout=subprocess.PIPE, cwd=CHECKOUT
        ) as call:
            for message in map(json.loads, call.stdout):
                if "refused" in message:
                    raise Refused(message["refused"])
                yield message
        assert call.returncode == 0

    def generate(self, **request):
        """The answer's token ids."""
        return token_ids(self.messages("Generate", **request))

    def ready_workers(self):
        """The name of each ready worker's host, by the worker's id."""
        (status,) = self.messages("GetStatus")
        return {worker["worker_id"]: worker["host"] for worker in status.get("workers", []) if worker.get("ready")}


def token_ids(messages):
    return [token for message in messages for c in message.get("choices", []) for token in c.get("token_ids", [])]


def main(target, key, certificate, method, fields):
    import grpc
    from google.protobuf.json_format import MessageToDict, Parse

    from tandem.protos import inference_pb2, inference_pb2_grpc

    if certificate:
        with open(certificate, "rb") as file:
            channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(file.read()))
    else:
        channel = grpc.insecure_channel(target)
    request = Parse(fields, getattr(inference_pb2, method.removesuffix("Stream") + "Request")())
    call = getattr(inference_pb2_grpc.InferenceStub(channel), method)
    try:
        answer = call(request, metadata=[("authorization", f"Bearer {key}")], timeout=500)
        for message in answer if method.endswith("Stream") else [answer]:
            print(json.dumps(MessageToDict(message, preserving_proto_field_name=True)), flush=True)
    except grpc.RpcError as error:
        print(json.dumps({"refused": f"{error.code().name}: {error.details()}"}))


if __name__ == "__main__":
    main(*sys.argv[1:])
