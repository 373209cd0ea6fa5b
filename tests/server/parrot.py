"""The `kvflash` command, over a model that says whatever its prompt's last «guillemets» hold.

The forward pass, the pool and the server are real; only the choice of token is not. «forever» never stops, and «fail»
raises. «memory» is answered with `memory()`. A prompt with no guillemets is answered by the model itself.
"""

import gc
import re
import sys
import time
import tracemalloc

from refimpl import Context
from refimpl.app.cli.main import main
from refimpl.paging.host_store import HostStore

decode = Context._decode


def memory():
    """The KiB still allocated since the first call, and the number of host stores, whose slabs tracemalloc cannot see.

    The resident size would not do: under transparent huge pages it creeps up by 2 MiB at a time with no allocation.
    """
    tracemalloc.start()
    gc.collect()
    stores = sum(isinstance(each, HostStore) for each in gc.get_objects())
    return f"{tracemalloc.get_traced_memory()[0] >> 10} {stores}"


def parrot(context, max_tokens, sampler, *others):
    tokenizer, start = context.model.tokenizer, len(context)
    if quoted := re.findall("«([^«»]*)»", tokenizer.decode(context.tokens, special=True)):
        if quoted[-1] == "fail":
            raise RuntimeError(tokenizer.decode(context.tokens))
        answer = memory() if quoted[-1] == "memory" else quoted[-1]
        ids = tokenizer.encode_raw(answer + "<|im_end|>")[len(tokenizer.encode_raw("")) :]

        def choose(logits, position):
            if quoted[-1] == "forever":
                time.sleep(0.02)
                return ids[0]
            return ids[position - start]

        sampler.choose = choose
    return decode(context, max_tokens, sampler, *others)


if __name__ == "__main__":
    Context._decode = parrot
    sys.exit(main())
