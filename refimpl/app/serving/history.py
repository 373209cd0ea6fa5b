"""Fitting a client's messages to what the model's chat template can show. Templates drop or refuse the rest."""

import json
from functools import cached_property
from itertools import takewhile
from typing import Any

from refimpl.app.serving.calls.forms import JSON
from refimpl.checkpoints.tokenizer import Tokenizer
from refimpl.support.errors import KVFlashError

Message = dict[str, Any]
PROBE = "probe7"
USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


class History:
    """Finds out what the template shows by trying it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def fitted(self, messages: list[Message]) -> list[Message]:
        if any(message["role"] == "system" for message in messages[1:]) and not self._shows_later_systems:
            messages = _with_one_system(messages)
        if any("tool_calls" in message for message in messages) and not self._shows_calls:
            messages = [self._with_calls_as_content(message) for message in messages]
        return messages

    @cached_property
    def _shows_later_systems(self) -> bool:
        return self._shows([USER, ASSISTANT, {"role": "system", "content": PROBE}, USER])

    @cached_property
    def _shows_calls(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {}}}
        return self._shows([USER, ASSISTANT | {"tool_calls": [call]}], tools=[])

    def _shows(self, messages: list[Any], **variables: Any) -> bool:
        try:
            return PROBE in self._tokenizer.render_tagged(messages, **variables)
        except KVFlashError:
            return False

    def _with_calls_as_content(self, message: Message) -> Message:
        """SmolLM3's template expects them there. The fences are ours, so they may be markers."""
        content, offsets = message["content"], []
        for call in message.get("tool_calls", ()):
            content += "\n" * bool(content)
            for fence, text in [
                (JSON.opening, f"\n{json.dumps(call['function'], ensure_ascii=False)}\n"),
                (JSON.closing, ""),
            ]:
                offsets += [len(content)] * (self._tokenizer.tag(fence) != fence)
                content += fence + text
        own = {key: value for key, value in message.items() if key != "tool_calls"}
        return own | {"content": content, "marker_offsets": offsets}


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Those at the start are joined. A later one becomes the user's words, so what came before it stays cached."""
    first = [message["content"] for message in takewhile(lambda each: each["role"] == "system", messages)]
    fitted: list[Message] = [{"role": "system", "content": "\n\n".join(first)}] if first else []
    after_system = False
    for message in messages[len(first) :]:
        is_system = message["role"] == "system"
        message = message | {"role": "user"} if is_system else message
        # Some templates want the turns to alternate.
        if (is_system or after_system) and message["role"] == fitted[-1]["role"] == "user":
            fitted[-1] = fitted[-1] | {"content": f"{fitted[-1]['content']}\n\n{message['content']}"}
        else:
            fitted.append(message)
        after_system = is_system
    return fitted
