"""Lark's own parser and zod's own validators judge random answers.

Needs `pip install lark`, and NODE_MODULES set to a folder in which npm has installed zod and zod-to-json-schema.
"""

import json
import os
import subprocess

import jsonschema
import pytest

from tests.workers.processors.grammar.languages import random_sentences
from tests.workers.processors.grammar.syntax.test_lark import CALCULATOR

# Valid in both versions of zod.
TYPES = """{
  text: z.string().min(1).max(5), whole: z.number().int().min(-3).max(300), real: z.number().positive(),
  email: z.string().email(), uuid: z.string().uuid(), datetime: z.string().datetime(), date: z.string().date(),
  time: z.string().time(), duration: z.string().duration(), base64: z.string().base64(), ulid: z.string().ulid(),
  regex: z.string().regex(/^[a-c]+\\d$/), prefix: z.string().startsWith("a."), enum: z.enum(["a", "b"]),
  literal: z.literal(3), nullable: z.boolean().nullable(), optional: z.boolean().optional(),
  union: z.union([z.boolean(), z.null()]), tuple: z.tuple([z.boolean(), z.null()]), list: z.array(z.boolean()).max(3),
  never: z.never().optional(), defaulted: z.boolean().default(true), record: z.record(z.string(), z.boolean()),
  byEnum: z.record(z.enum(["a", "b"]), z.boolean()), byUuid: z.record(z.string().uuid(), z.boolean()),
  byPattern: z.record(z.string().regex(/^[a-z]+$/).max(3), z.null()), byLength: z.record(z.string().min(2), z.null()),
  tagged: z.discriminatedUnion("k", [z.object({k: z.literal("a")}), z.object({k: z.literal("b"), v: z.null()})]),
  tree: (tree = z.lazy(() => z.object({children: z.array(tree).max(1)}))),
}"""
SCRIPT = f"""
const [version, answers] = JSON.parse(require("fs").readFileSync(0));
const {{z}} = require("zod/" + version);
const convert = version == "v4" ? z.toJSONSchema : require("zod-to-json-schema").zodToJsonSchema;
const more = version == "v3" ? {{}} :
  {{hostname: z.hostname(), ipv4: z.ipv4(), partial: z.partialRecord(z.enum(["a"]), z.null())}};
const types = Object.entries({{...{TYPES}, ...more}}).map(([name, type]) => [name, z.object({{value: type}})]);
const invalid = (name, type) => answers[name].filter(text => !type.safeParse(JSON.parse(text)).success);
const results = types.map(([name, type]) => [name, answers ? invalid(name, type) : convert(type)]);
console.log(JSON.stringify(Object.fromEntries(results)));
"""
# zod 3 asks more of these than its schemas say.
STRICTER = {"v3": {"text", "email", "datetime", "time", "base64"}, "v4": set()}
LARK_GRAMMARS = {
    "calculator": CALCULATOR.removeprefix("\ufeff").replace("\r", ""),
    "json": """
        ?start: value
        ?value: "{" [_list{pair}] "}" | "[" [_list{value}] "]" | ESCAPED_STRING | SIGNED_NUMBER -> number | "null"
        pair: ESCAPED_STRING ":" value
        _list{item}: item ("," item)*
        %import common (ESCAPED_STRING, SIGNED_NUMBER, WS)
        %ignore WS
    """,
    "lazy": 'start: (QUOTED | COMMENT)~1..3\nQUOTED: /\'.*?\'/\nCOMMENT: "<" /(.|\\n)*?/ ">"',
}


def zod(version, answers=None):
    if not os.environ.get("NODE_MODULES"):
        pytest.skip("set NODE_MODULES to a folder with zod and zod-to-json-schema")
    environment = {**os.environ, "NODE_PATH": os.environ["NODE_MODULES"]}
    request = json.dumps([version, answers]).encode()
    return json.loads(subprocess.check_output(["node", "-e", SCRIPT], input=request, env=environment))


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_what_zod_emits_is_accepted_and_every_answer_validates(version):
    schemas = zod(version)
    answers = {name: random_sentences(20, json_schema=json.dumps(schema)) for name, schema in schemas.items()}
    for name, schema in schemas.items():
        assert all(jsonschema.validate(json.loads(text), schema) is None for text in answers[name])
    assert {name for name, invalid in zod(version, answers).items() if invalid} <= STRICTER[version]


@pytest.mark.parametrize("name", LARK_GRAMMARS)
def test_lark_parses_every_answer(name):
    parser = pytest.importorskip("lark").Lark(LARK_GRAMMARS[name])
    for text in random_sentences(60, grammar=LARK_GRAMMARS[name]):
        parser.parse(text)
