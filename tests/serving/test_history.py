"""What a client's messages become under templates that refuse or drop some of them."""

import pytest
from scripted_model import QWEN, talking_checkpoint
from written_calls import MARKERS, as_json

from refimpl import KVFlashError
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.engine import Engine, EngineOptions
from refimpl.app.serving.prompting import Prompter
from refimpl.app.serving.request import Chat

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
DROPS = PLAIN.replace("[", "{% if loop.first or m.role != 'system' %}[").replace("{% endfor", "{% endif %}{% endfor")
REFUSES = PLAIN.replace("[", "{{ raise_exception('no') if m.role == 'system' and not loop.first }}[")


@pytest.fixture
def prompter(tmp_path):
    engine = Engine(EngineOptions(str(talking_checkpoint(tmp_path / "model", markers=MARKERS)), "cpu"))

    def make(template):
        engine.tokenizer.chat_template = template
        return Prompter(engine, 999), engine.tokenizer

    return make


@pytest.mark.parametrize("template", [PLAIN, DROPS, REFUSES], ids=["shows", "drops", "refuses"])
def test_a_system_message_reaches_the_model_wherever_it_stands(prompter, template):
    roles = ["system", "system", "user", "system", "assistant", "system", "user"]
    prompts, tokenizer = prompter(template)
    text = tokenizer.decode(prompts.chat(Chat([{"role": role, "content": str(n)} for n, role in enumerate(roles)])).ids)
    kept = "".join(f"[{role}]{n}" for n, role in enumerate(roles))
    assert text == (kept if template == PLAIN else "[system]0\n\n1[user]2\n\n3[assistant]4[user]5\n\n6")


def test_calls_that_the_template_would_drop_become_content_and_only_their_fences_are_markers(prompter):
    function, (prompts, tokenizer) = {"name": "say", "arguments": {"text": "</tool_call>"}}, prompter(PLAIN)
    said = {"role": "assistant", "content": "So.", "tool_calls": [{"function": function}]}
    ids = prompts.chat(Chat([{"role": "user", "content": "Hi"}, said, {"role": "tool", "content": "Done"}])).ids
    assert tokenizer.decode(ids) == f"[user]Hi[assistant]So.\n{as_json(*function.values())}[tool]Done"
    assert [tokenizer.markers[id_] for id_ in ids if id_ in tokenizer.markers] == MARKERS[2:]


def test_tools_that_the_template_would_drop_are_refused(prompter):
    chat = Chat([{"role": "user", "content": "Hi"}], tools=[Tool("tide")])
    assert prompter(QWEN)[0].chat(chat)
    with pytest.raises(KVFlashError, match=r"^tools: "):
        prompter(PLAIN)[0].chat(chat)
