"""Time a real server as its client sees it: each turn's first token, and what HTTP adds to a token.

python tests/server/measure.py TOKENS MODEL [flags of kvflash serve]

A folder with no weights, but a tokenizer, runs on random ones.
"""

import sys
import time
from functools import partial
from pathlib import Path

from server_tools import CHAT, COMPLETE, serving

from refimpl import load_model
from refimpl.app.cli.flags import start_engine
from refimpl.app.cli.main import main, make_parser
from refimpl.app.serving import engine
from refimpl.bench.facts import story

QUESTIONS = ["Who brought the flour up the hill?", "What did Pim do?", "And why?", "Who else was there?"]
PROMPT, WRITTEN = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,", 200


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def turns(server, document):
    """A request for one token ends at its first. The same again, in full, gives the answer to go on from."""
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question if messages else f"{document}\n\n{question}"})
        reply, seconds = timed(partial(server.ok, CHAT, {"messages": messages, "max_tokens": 1}))
        total, cached = reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        print(f"{total:,} tokens, {total - cached:,} of them read: first token in {seconds:.3f} s", flush=True)
        messages.append(server.ok(CHAT, {"messages": messages, "max_tokens": 24})["choices"][0]["message"])


def added_to_a_token(server, flags):
    """The best of five streams, against the best of five runs of the library in this process, in turns."""
    context = start_engine(make_parser().parse_args(["serve", *flags])).open_context(1)

    def directly():
        context.reset()
        context.feed(context.model.tokenizer.encode_raw(PROMPT))
        return list(context.generate(WRITTEN))

    stream = partial(server.ok, COMPLETE, {"prompt": PROMPT, "max_tokens": WRITTEN, "stream": True})
    count, runs = len(directly()), [(timed(stream)[1], timed(directly)[1]) for _ in range(5)]
    served, direct = (1000 * min(seconds) / count for seconds in zip(*runs, strict=True))
    print(f"each of {count} tokens takes {served:.2f} ms streamed, and {direct:.2f} ms from the library")


if __name__ == "__main__":
    length, *flags = sys.argv[1:]
    weightless = Path(flags[0]).is_dir() and not list(Path(flags[0]).glob("*.safetensors"))
    if length == "serve":  # this script is its own server
        engine.load_model = partial(load_model, random_weights=weightless)
        sys.exit(main(sys.argv[1:]))
    tokenizer = engine.tokenizer_of(flags[0])
    ids = tokenizer.encode("\n\n".join(story()))
    with serving(*flags, program=__file__) as server:
        turns(server, tokenizer.decode((ids * (int(length) // len(ids) + 1))[: int(length)]))
        if not weightless:
            added_to_a_token(server, flags)
