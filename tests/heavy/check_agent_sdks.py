"""Agent SDKs on their default settings, with only the base URL changed, against SmolLM3-3B: 6 GB to download.

The SDKs set no seed. So that a run can be repeated, the server's copy of the model is greedy by default, and thinks
only where it is told to. AGENT_MODEL names a model to serve as it is instead.
"""

import asyncio
import contextlib
import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
from pydantic import BaseModel

from benchmarks.support.server import Server
from tandem.workers.checkpoint.hub import fetch

pytestmark = pytest.mark.timeout(3600)

KEY = "open-sesame"
ASK = "Use the tool to find the temperature in Oslo, then report it."
# Traces, telemetry and checks for updates.
PRIVATE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "NO_PROXY": "*",
}
streamed_or_not = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
typed_or_not = pytest.mark.parametrize("typed", [False, True], ids=["text", "typed"])


class Weather(BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if named := os.environ.get("AGENT_MODEL"):
        return named
    folder, published = tmp_path_factory.mktemp("SmolLM3-3B"), Path(fetch("HuggingFaceTB/SmolLM3-3B"))
    template = (published / "chat_template.jinja").read_text()
    for old, new in (("set enable_thinking = true", "set enable_thinking = false"), ('"%d %B %Y"', '"1 July 2025"')):
        assert old in template
        template = template.replace(old, new)
    (folder / "chat_template.jinja").write_text(template)
    generation = json.loads((published / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(generation | {"temperature": 0}))
    for file in published.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return str(folder)


@pytest.fixture(scope="module")
def server(model):
    flags = ("--quantize", "int4", "--max-context", 8192, "--kv-cache-tokens", 16384, "--api-key", KEY)
    with Server("--model", model, *flags) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module", autouse=True)
def only_the_server(server):
    """Points the SDKs at the server. An attempt to reach any other address is stopped, and fails the checks."""
    host, port = server.http.removeprefix("http://").split(":")
    strays, is_watching = [], True

    def watch(event, arguments):
        if is_watching and event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
            address = arguments[:2] if event == "socket.getaddrinfo" else arguments[1]
            if tuple(address[:2]) not in ((host, int(port)), (host.encode(), int(port))):
                strays.append(address)
                raise PermissionError(f"only the server under test may be contacted, not {address}")

    sys.addaudithook(watch)
    urls = {"OPENAI_BASE_URL": f"{server.http}/v1", "ANTHROPIC_BASE_URL": server.http}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (PRIVATE | urls | {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}).items():
            patch.setenv(name, value)
        yield
    is_watching = False
    assert strays == []


@pytest.fixture(autouse=True)
def validated(only_the_server, monkeypatch):
    """Makes both SDKs validate every reply and event against their types, which by default they do not."""
    seen = []
    for name in ("openai", "anthropic"):
        client = import_module(f"{name}._base_client").BaseClient

        def process(self, *, process=client._process_response_data, **arguments):
            assert hasattr(self, "_strict_response_validation")
            self._strict_response_validation = True
            seen.append(arguments["cast_to"])
            return process(self, **arguments)

        monkeypatch.setattr(client, "_process_response_data", process)
    yield
    print(f"{len(seen)} replies and events were validated")
    assert seen


@pytest.fixture
def get_temperature():
    """Only a call of this tool can tell the model the number."""
    cities = []

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city.

        Args:
            city: The name of the city.
        """
        cities.append(city)
        return "23 degrees Celsius"

    yield get_temperature
    assert "Oslo" in "".join(cities)


@pytest.fixture(scope="module")
def loop():
    """One for all checks, since openai-agents keeps its connections from one run to the next."""
    with asyncio.Runner() as runner:
        yield runner


def check(result, typed):
    print(repr(result))
    if typed:
        assert result == Weather(city="Oslo", celsius=23)
    else:
        assert "23" in str(result)


@streamed_or_not
@typed_or_not
def test_openai_agents(model, loop, get_temperature, streamed, typed):
    from agents import Agent, Runner, function_tool

    # It takes what comes before the first slash as the name of a provider.
    asked = {"name": "weather", "model": f"openai/{model}", "tools": [function_tool(get_temperature)]}
    agent = Agent(**asked, output_type=Weather if typed else None)

    async def run():
        if not streamed:
            return await Runner.run(agent, ASK)
        result = Runner.run_streamed(agent, ASK)
        kinds = {event.data.type async for event in result.stream_events() if event.type == "raw_response_event"}
        assert {"response.function_call_arguments.delta", "response.output_text.delta"} <= kinds
        return result

    check(loop.run(run()).final_output, typed)


@streamed_or_not
@pytest.mark.parametrize("provider", ["openai-responses", "openai-chat", "anthropic"])
def test_pydantic_ai(model, loop, get_temperature, provider, streamed):
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{model}", tools=[get_temperature], output_type=Weather)

    async def run():
        if not streamed:
            return (await agent.run(ASK)).output
        async with agent.run_stream(ASK) as result:
            return await result.get_output()

    check(loop.run(run()), typed=True)


@pytest.mark.parametrize("provider", ["openai-responses", "anthropic"])
def test_pydantic_ai_takes_a_streamed_thought_and_sends_it_back(model, loop, get_temperature, provider):
    from pydantic_ai import Agent, UsageLimitExceeded, UsageLimits, capture_run_messages

    settings = {"extra_body": {"thinking_budget": 30, "reasoning": {"effort": "low"}}}
    if provider == "anthropic":
        settings = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 30}}
    agent = Agent(f"{provider}:{model}", instructions="Be brief.", tools=[get_temperature], model_settings=settings)

    async def read(_, events):
        async for _ in events:
            pass

    async def run():
        # With its thought cut short, the model may call the tool again and again.
        with capture_run_messages() as messages, contextlib.suppress(UsageLimitExceeded):
            await agent.run(ASK, event_stream_handler=read, usage_limits=UsageLimits(request_limit=2))
        return [message for message in messages if message.kind == "response"]

    first, second = loop.run(run())
    assert [part.part_kind for part in first.parts] == ["thinking", "tool-call"]
    # The cache can hold the first answer only if its thought came back.
    assert second.usage.cache_read_tokens > first.usage.input_tokens + 16


@streamed_or_not
@typed_or_not
def test_anthropic(model, get_temperature, streamed, typed):
    import anthropic

    asked = {"model": model, "max_tokens": 4096, "messages": [{"role": "user", "content": ASK}], "stream": streamed}
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        **asked, tools=[anthropic.beta_tool(get_temperature)], output_format=Weather if typed else anthropic.omit
    )
    message = runner.until_done()
    assert message.stop_reason == "end_turn"
    check(message.parsed_output if typed else message.content[-1].text, typed)


@streamed_or_not
@pytest.mark.parametrize("kind", ["ToolCallingAgent", "CodeAgent"])
def test_smolagents(model, get_temperature, kind, streamed):
    import smolagents

    tools, api = [smolagents.tool(get_temperature)], smolagents.OpenAIModel(model)
    # Left to itself, the model gives a made-up final answer in the same step as its call, which smolagents refuses.
    task = (
        "Get the temperature in Oslo. In your first step use only get_temperature. Report its result in a later step."
    )
    result = getattr(smolagents, kind)(tools, api, stream_outputs=streamed).run(task, return_full_result=True)
    assert result.state == "success"
    check(result.output, typed=False)
