"""`tandem chat`."""

import contextlib
import sys
from typing import Any

from tandem.cluster.cli.flags import flags
from tandem.cluster.cli.generate import system_messages
from tandem.cluster.cli.options import Client, Color, Quiet, System, connect, request_options
from tandem.cluster.cli.terminal import complain, show
from tandem.workers.errors import InvalidRequest, RequestError


@flags(options=request_options, client=connect)
def chat(
    system: System = None, color: Color = False, quiet: Quiet = False, *, options: dict[str, Any], client: Client
) -> None:
    """Talk with a running server. Ctrl-C stops an answer, /clear starts afresh, /exit or Ctrl-D leaves.

    With --tool, you type the result of each call.
    """
    model, interactive = client.status(options.get("model")).model, sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives input() a history and line editing
        print(f"Talking with {model!r}. /clear starts afresh, /exit leaves.", file=sys.stderr)
    messages: list[Any] = system_messages(system)
    options["logprobs"] = 0 if color else None
    while (line := _next_line("> " if interactive else "")) != "/exit":
        if line == "/clear":
            messages = system_messages(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                while (
                    answer := show(client.stream(asked, **options), color=color, stats=not quiet)
                ).finish_reason == "tool_calls":
                    asked.append(answer.message)
                    for call in answer.tool_calls:
                        if (result := _next_line(f"{call.name} returns> " if interactive else "")) == "/exit":
                            return
                        asked.append({"role": "tool", "tool_call_id": call.id, "content": result})
                messages = [*asked, answer.message.model_copy(update={"tool_calls": ()})]  # any call here was cut off
            except (KeyboardInterrupt, RequestError) as error:
                if not interactive:
                    raise
                if isinstance(error, RequestError):
                    complain(error)


def _next_line(sign: str) -> str:
    try:
        return input(sign).strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        raise InvalidRequest("standard input is not UTF-8") from None
