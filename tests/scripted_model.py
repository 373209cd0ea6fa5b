"""A tiny model that says what a test dictates, with templates like Qwen's and Gemma's. Its weights are random."""

import json
import shutil

from tiny_checkpoints import tiny
from tokenizers import AddedToken, Tokenizer

from refimpl.decoding.sampling import Sampler

QWEN = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content.split("</think>")[-1].lstrip("\\n") if m.role == "assistant" else m.content -}}
{% for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% endif %}{% endif %}"""
GEMMA_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def talking_checkpoint(folder, family="qwen3_5", generation=None, markers=()):
    """`markers` become tokens that are not flagged special, as Qwen's <think> is."""
    shutil.copytree(tiny(family), folder)
    (folder / "chat_template.jinja").write_text(QWEN)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(spelling, normalized=False) for spelling in GEMMA_TOKENS])
    tokenizer.add_tokens([AddedToken(spelling, normalized=False) for spelling in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def dictate(monkeypatch, folder, text):
    """Every answer is this text, special tokens as spelled, and then the end of the turn."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text + "<|im_end|>", add_special_tokens=False).ids
    monkeypatch.setattr(Sampler, "choose", lambda self, *_, **__: next(vars(self).setdefault("_said", iter(ids))))
