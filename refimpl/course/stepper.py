"""The page that `kvflash trace` makes, for a few lines of a lesson."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from refimpl.conformance import tracing
from refimpl.conformance.pagers.trace_page import write_page
from refimpl.context import Context
from refimpl.course.pictures import show_page


@contextmanager
def stepping(context: Context, words: Sequence[str] = ()) -> Iterator[None]:
    """Record every move that the block causes, and then show a page that steps through them.

    `words` is the word for each token id, for a model that has no tokenizer.
    """
    with TemporaryDirectory() as folder:
        trace, page, size = Path(folder, "trace.jsonl"), Path(folder, "page.html"), context.settings.chunk
        with tracing(context, trace):
            yield
        text = [words[token] if words else str(token) for token in context.tokens]
        with trace.open("a", encoding="utf-8") as file:
            for chunk, start in enumerate(range(0, len(text), size)):
                line = {"event": "text", "chunk": chunk, "text": " ".join(text[start : start + size])}
                print(json.dumps(line), file=file)
        if broken := write_page(trace, page):
            raise broken
        show_page(page.read_text(encoding="utf-8"))
