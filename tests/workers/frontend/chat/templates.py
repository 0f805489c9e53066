"""Small templates, each of which writes calls as one family does."""

from tandem.testing.tiny_model import CHAT_TEMPLATE

PLAIN = CHAT_TEMPLATE
_ARGUMENTS = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_QUOTED = (
    '{% macro q(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | dictsort %}{{ k }}:{{ q(x) }}{{ "" if loop.last else "," }}{% endfor %}{{ "}" }}'
    '{% elif v is sequence %}[{% for x in v %}{{ q(x) }}{{ "" if loop.last else "," }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call, between="", before="", after="", thought=("<think>", "</think>"), head="", opens=""):
    """`call` is the Jinja of the call `c`, whose function is `f`. `opens` follows the start of the answer's turn."""
    source = (
        head + "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        f"{{% if m.reasoning_content %}}{thought[0]}{{{{ m.reasoning_content }}}}{thought[1]}{{% endif %}}"
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}<|end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|start|>assistant\n{opens}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja drops a line break after a block


def _each(body):
    return "{% for k, v in f.arguments | items %}" + body + "{% endfor %}"


def _object(key="arguments", more=""):
    return '{"name": "{{ f.name }}", "' + key + '": ' + _ARGUMENTS + more + "}"


def _dsml(block):
    kind = "{{ 'true' if v is string else 'false' }}"
    each = _each(f'<｜DSML｜parameter name="{{{{ k }}}}" string="{kind}">{_VALUE}</｜DSML｜parameter>\n')
    call = '<｜DSML｜invoke name="{{ f.name }}">\n' + each + "</｜DSML｜invoke>\n"
    return template(call, before=f"\n\n<｜DSML｜{block}>\n", after=f"</｜DSML｜{block}>")


def _deepseek(call, between):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return template(call, between, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")


_HERMES_CALL = f"<tool_call>\n{_object()}\n</tool_call>"
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_MISTRAL = {"thought": ("[THINK]", "[/THINK]")}
HERMES = template(_HERMES_CALL, "\n", "\n", opens=_SWITCH)
OPENS_THOUGHT = template(_HERMES_CALL, "\n", "\n", opens="<think>\n")
BY_FORMAT = {
    "hermes": HERMES,
    "qwen3_coder": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each(f"<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "glm": template(
        "<tool_call>{{ f.name }}"
        + _each(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>")
        + "</tool_call>"
    ),
    "llama3": template("{% if loop.first %}" + _object("parameters") + "{% endif %}"),
    "mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS, **_MISTRAL),
    "mistral_v11": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS, **_MISTRAL),
    "mistral_v3": template(_object(more=', "id": "{{ c.id }}"'), ", ", "[TOOL_CALLS][", "]", **_MISTRAL),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{{ f.name }}\n```json\n" + _ARGUMENTS + "\n```", "\n"),
    "deepseek_v31": _deepseek("{{ f.name }}<｜tool▁sep｜>" + _ARGUMENTS, ""),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "gemma4": template(
        "<|tool_call>call:{{ f.name }}{{ q(f.arguments) }}<tool_call|>",
        thought=("<|channel>thought\n", "<channel|>"),
        head=_QUOTED,
    ),
    "granite": template(_object(), ", ", "<|tool_call|>[", "]"),
    "gpt_oss": template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + _ARGUMENTS
        + "{% endif %}",
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ),
    "tandem": template(_object(), ", ", "<tool_call>[", "]</tool_call>"),
}
