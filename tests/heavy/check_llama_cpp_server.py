"""llama.cpp's own tests of its OpenAI routes, read from the checkout at LLAMA_CPP and run against Tandem.

They were written for a model of their own, so each of their assertions is judged apart: it must hold unless it is
listed here as particular to llama.cpp. Their requests are sent as they are, but for the model's name, the seed that
their server has as a flag, and the name of `/tokenize`'s text.
"""

import ast
import itertools
import os
import re
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import pytest

from benchmarks.support.server import Server
from tests.servers import MODEL

if not os.environ.get("LLAMA_CPP"):
    pytest.skip("set LLAMA_CPP to a checkout of llama.cpp", allow_module_level=True)
FOLDER = Path(os.environ["LLAMA_CPP"], "tools/server/tests")
FILES = {
    "test_chat_completion": "",
    "test_completion": "openai_library",
    "test_security": "openai_library",
    "test_tool_call": "",
}
# The tests, and their assertions.
PARTICULAR = {
    "its model's words": (r"(chat_)?completion(_stream)?(_with_openai_library)?-", r"^match_regex"),
    "its model's tokens": (r"chat_completion(_stream|_cached_tokens)?-", r"== n_(prompt|cache)$"),
    "its build number and alias": (r"", r"system_fingerprint.*startswith\('b'\)|== 'llama-test-model'"),
    "chunks of their own for role and end": (r".*(stream|timings)", r"delta.*content('\])? is None|^'content' not in"),
    "its diagnostics": (r"", r"__verbose|timings|last_progress|total_batch_count"),
    "its error's own fields": (r"context_size_exceeded", r"exceed_context_size_error|n_prompt_tokens|n_ctx"),
}
OTHER_REQUESTS = {
    "apply_chat_template": "/apply-template is llama.cpp's own route",
    "chat_completions_token_count|deferred_tool_reference": "/chat/completions/input_tokens is llama.cpp's own route",
    "invalid_chat_completion_req-7": "llama.cpp continues a last assistant's message, and so refuses two in a row",
}


class Adapted(ast.NodeTransformer):
    def visit_Assert(self, node):
        """It becomes a call that notes its source if it fails or raises, and goes on."""
        source = ast.unparse(node.test)
        return ast.parse(f"check(lambda: {source}, {source!r})").body[0]

    def visit_keyword(self, node):
        return ast.keyword("model", ast.Constant(MODEL)) if node.arg == "model" else self.generic_visit(node)

    def visit_FunctionDef(self, node):
        """Their slow tests download models of their own."""
        left_out = any(re.match(r"pytest\.mark\.(slow|skip)", ast.unparse(each)) for each in node.decorator_list)
        return None if left_out else self.generic_visit(node)


def load(path, helpers=None):
    module = ModuleType(path.stem)
    vars(module).update(vars(helpers) if helpers else {}, __file__=str(path))
    tree = ast.parse(re.sub(r"(?m)^(import wget|from utils import \*|sys\.path\.insert.*)$", "", path.read_text()))
    exec(compile(ast.fix_missing_locations(Adapted().visit(tree) if helpers else tree), path, "exec"), vars(module))
    return module


UTILS = load(FOLDER / "utils.py")


def cases():
    for file, wanted in FILES.items():
        module = load(FOLDER / "unit" / f"{file}.py", UTILS)
        for name, test in vars(module).items():
            if name.startswith("test_") and wanted in name:
                for index, chosen in enumerate(itertools.product(*map(arguments, getattr(test, "pytestmark", [])))):
                    given = {key: value for each in chosen for key, value in each.items()}
                    yield pytest.param(module, test, given, id=f"{name.removeprefix('test_')}-{index}")


def arguments(mark):
    names = mark.args[0].split(",")
    return [dict(zip(names, row if len(names) > 1 else [row], strict=True)) for row in mark.args[1]]


@pytest.fixture(scope="module")
def server():
    with Server("--model", MODEL, "--max-context", 1024, "--kv-cache-tokens", 4096, "--draft", "ngram") as server:
        yield server


def stand_in(server):
    class Running(UTILS.ServerProcess):
        def start(self, **_):
            self.server_host, self.server_port = urlsplit(server.http).hostname, urlsplit(server.http).port

        def make_request(self, method, path, data=None, *others, **named):
            data = {"prompt": data["content"]} if path == "/tokenize" else {"seed": 42} | data | {"model": MODEL}
            return super().make_request(method, path, data, *others, **named)

        def make_stream_request(self, method, path, data=None, *others, **named):
            return super().make_stream_request(method, path, {"seed": 42} | data, *others, **named)

    running = Running()
    running.n_ctx, running.n_slots = 1024, 1
    return running


@pytest.mark.parametrize(("module", "test", "given"), list(cases()))
def test_a_request_behaves(server, module, test, given, request):
    failed = set()

    def check(holds, source):
        try:
            if not holds():
                failed.add(source)
        except (KeyError, TypeError):
            failed.add(source)

    module.check, module.server = check, stand_in(server)
    try:
        test(**given)
    except Exception as error:
        failed.add(f"{type(error).__name__}: {error}")
    case = request.node.callspec.id
    known = [pattern for (cases, pattern) in PARTICULAR.values() if re.match(cases, case)]
    unexpected = {source for source in failed if not any(re.search(pattern, source) for pattern in known)}
    print(f"\n{case}: {'particular: ' + str(len(failed)) if failed else 'as written'}")
    if reason := next((reason for cases, reason in OTHER_REQUESTS.items() if re.match(cases, case)), None):
        assert unexpected, "it behaves: take it off the list"
        pytest.xfail(reason)
    assert not unexpected, sorted(unexpected)
