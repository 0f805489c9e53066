"""Other people's clients against a real server. Too heavy for the default tests, so run it by name:

    pip install guidellm langchain-openai schemathesis
    pytest tests/cluster/api/interop.py

It serves the default model for LangChain, and SmolLM2-135M for the other two.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from benchmarks.support.server import Server
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.config import DEFAULT_MODEL
from tests.servers import MODEL

TOOLS = Path(sys.executable).parent
# None of the three may talk to anyone but the server.
PRIVATE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "*"}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_runs_with_no_errors(smol_server, tmp_path, route):
    command = [
        *(TOOLS / "guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={smol_server.http},request_format={route}"),
        *("--tokenizer", f"kind=huggingface_auto,model={fetch(MODEL, weights=False)}"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=32"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=24"),
        *("--output", "kind=json,path=report.json"),
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | PRIVATE, check=True)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert metrics["request_totals"] == {"successful": 24, "errored": 0, "incomplete": 0, "total": 24}
    assert metrics["output_token_count"]["successful"]["mean"] == 32


def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    with Server("--model", tiny_model, "--max-context", 256, "--threads", 1) as server:
        command = [
            *(TOOLS / "schemathesis", "run", f"{server.http}/openapi.json", "--checks", "not_a_server_error"),
            *(
                "--max-examples",
                os.environ.get("EXAMPLES", "300"),
                "--seed",
                "1",
                "--suppress-health-check",
                "all",
                "--request-timeout",
                "120",
            ),
        ]
        subprocess.run(command, cwd=tmp_path, env=os.environ | PRIVATE, check=True)
        answered = Counter(re.findall(r"request '(chatcmpl|cmpl|resp|msg)[-_]\w+' OK", server.log()))
        print(answered)
        assert len(answered) == 4  # or the bodies were all refused, and the replies are untried
        assert "Traceback" not in server.log()


def test_langchain_gets_structured_output_and_calls_a_tool(monkeypatch):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    class City(BaseModel):
        """A city, and the country that it is in."""

        city: str = Field(max_length=30)
        country: str = Field(max_length=30)

    @tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return f"It is 23 degrees in {city}."

    with Server("--kv-cache-tokens", 2048) as server:
        for name, value in PRIVATE.items():
            monkeypatch.setenv(name, value)
        model = ChatOpenAI(base_url=f"{server.http}/v1", api_key="none", model=DEFAULT_MODEL, temperature=0)
        for method in ("json_schema", "function_calling"):
            found = model.with_structured_output(City, method=method).invoke("Record the city of Paris, in France.")
            assert found == City(city="Paris", country="France")

        agent, messages = model.bind_tools([get_weather]), [HumanMessage("What is the weather in Oslo?")]
        first, *chunks = agent.stream(messages)
        asked = sum(chunks, first)
        assert [(call["name"], call["args"]) for call in asked.tool_calls] == [("get_weather", {"city": "Oslo"})]
        told = agent.invoke([*messages, asked, get_weather.invoke(asked.tool_calls[0])])
        assert "23" in told.content and not told.tool_calls
        assert not agent.invoke("Who wrote Hamlet?").tool_calls
