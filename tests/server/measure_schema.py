"""How often a sampled answer fits its schema, and what that costs a client, on a real server.

python tests/server/measure_schema.py MODEL [flags of kvflash serve]
"""

import json
import sys
import time

import jsonschema
from server_tools import CHAT, asking, serving, text_in

REPLIES = 100
PROPERTIES = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 1, "maximum": 99},
    "job": {"enum": ["baker", "sailor", None]},
    "likes": {"type": "array", "items": {"$ref": "#/$defs/Word"}, "minItems": 1, "maxItems": 3},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
SCHEMA["$defs"] = {"Word": {"type": "string", "pattern": "^[a-z]{2,12}$"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
QUESTION = asking("Invent a person. Give their name, age, job and likes, as JSON.", temperature=1)

if __name__ == "__main__":
    fitting, cut_off, totals = 0, 0, {"held": [0, 0], "free": [0, 0]}

    def ask(arm, **fields):
        started, reply = time.perf_counter(), server.ok(CHAT, QUESTION | fields)
        totals[arm][0] += reply["usage"]["completion_tokens"]
        totals[arm][1] += time.perf_counter() - started
        return reply

    with serving(*sys.argv[1:]) as server:
        server.ok(CHAT, QUESTION | {"max_tokens": 1})
        for seed in range(REPLIES):
            reply = ask("held", seed=seed, max_tokens=200, response_format=FORMAT)
            ask("free", seed=seed, max_tokens=reply["usage"]["completion_tokens"])
            if reply["choices"][0]["finish_reason"] == "length":
                cut_off += 1
            else:
                fitting += jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text_in(CHAT, reply)))
    held, free = (tokens / seconds for tokens, seconds in totals.values())
    print(f"{fitting} of {REPLIES - cut_off} fit, and {cut_off} were cut off")
    print(f"{held:.2f} tokens/s, against {free:.2f} with no schema: {held / free:.1%}")
