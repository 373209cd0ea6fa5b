"""A chat's context holds what the template says, and earlier turns are not read again."""

import shutil

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from scripts import assert_close, assert_same_bits, ledger
from tiny_checkpoints import tiny

from refimpl import Context, KVFlashError, PrefixCache, load_model
from refimpl.app.serving.conversation import Conversation

DOCUMENT = "The quick brown fox jumps over the lazy dog. " * 4
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nTHINK{% endif %}"
TEMPLATES = {
    "keeps": TURNS.replace("CONTENT", "m.content") + PROMPT.replace("THINK", ""),
    "drops thinking": TURNS.replace("CONTENT", "m.content") + PROMPT.replace("THINK", "<t>"),
    "strips reasoning": TURNS.replace("CONTENT", "m.content.split('<|im_start|>')[-1]") + PROMPT.replace("THINK", ""),
    "counts turns": "{{ messages | length }}" + TURNS.replace("CONTENT", "m.content") + PROMPT.replace("THINK", ""),
}
SMALL = {"chunk": 8, "sinks": 1, "tail": 4, "tau": 4, "max_ctx": 900, "kv": "f32", "exact": False}


def chat_model(tmp_path, template, family="qwen3_5", device="cpu"):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES[template])
    model = load_model(folder, device, widen=True)
    logits = model.logits
    model.logits = lambda hidden: logits(hidden) + only_letters
    only_letters = model.device.zeros((model.vocab_size,), "f4")  # so that a random model writes valid text
    only_letters[ord("a") : ord("z")] = 50
    return model


def turn(conversation, question):
    reading = conversation.ask(question)
    return reading, "".join(conversation.answer(max_tokens=6))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_shared"])
@pytest.mark.parametrize(
    ("template", "undone"), [("keeps", 0), ("drops thinking", "the last turn"), ("counts turns", None)]
)
def test_the_context_holds_the_templates_text(tmp_path, device, family, template, undone):
    model = chat_model(tmp_path, template, family, device)
    conversation = Conversation(Context(model, None, **SMALL), "Be brief.", DOCUMENT)
    turn(conversation, last := "First?")
    for question in ["A second, longer question than the first one?", "<|im_end|> Third?"]:
        before, ids = len(conversation.context), conversation.prompt_for(question)
        reading = conversation.ask(question)
        assert conversation.context.tokens == ids
        if undone == "the last turn":  # its answer, its question, and the template's few tokens around those
            assert min(len(last), 32) + 6 <= reading.undone <= 32 + 6
        else:
            assert reading.undone == (before if undone is None else undone)
        last = question
        assert reading.read == len(ids) - before + reading.undone
        assert_close(conversation.context.logits, Context(model, None, **SMALL).feed(ids))
        assert len("".join(conversation.answer(max_tokens=6))) == 6


@pytest.mark.parametrize("template", ["keeps", "drops thinking"])
def test_a_saved_conversation_goes_on_without_rereading(tmp_path, template):
    model = chat_model(tmp_path, template)
    conversation = Conversation(Context(model, 64, **SMALL), document=DOCUMENT)
    conversation.prepare()
    turn(conversation, "First?")
    conversation.save(tmp_path / "chat")
    loaded = Conversation(Context.load(tmp_path / "chat", model))
    reading, answer = turn(loaded, "Second?")
    assert (reading, answer) == turn(conversation, "Second?") and reading.undone == 0 and reading.read < 40
    assert_same_bits(loaded.context.logits, conversation.context.logits)


def test_an_answer_that_is_cut_short_is_kept(tmp_path):
    conversation = Conversation(Context(chat_model(tmp_path, "keeps"), 64, **SMALL), document=DOCUMENT)
    conversation.ask("First?")
    pieces = conversation.answer(max_tokens=50)
    start = next(pieces) + next(pieces)
    pieces.close()
    assert conversation.messages[-1] == {"role": "assistant", "content": start, "marker_offsets": []}
    assert turn(conversation, "Second?")[0].undone == 0


def test_a_question_that_is_interrupted_or_too_long_costs_only_itself(tmp_path):
    def interrupt(length):
        raise KeyboardInterrupt

    conversation = Conversation(Context(chat_model(tmp_path, "keeps"), 64, **SMALL), document=DOCUMENT)
    turn(conversation, "First?")
    before = len(conversation.context)
    with pytest.raises(KVFlashError, match="max_ctx"):
        conversation.ask("x" * 900)
    with pytest.raises(KeyboardInterrupt):
        conversation.ask("y" * 99, lambda length: length > before + 30 and interrupt(length))
    ids = conversation.prompt_for("Second?")
    assert conversation.ask("Second?").read == len(ids) - before and conversation.context.tokens == ids


def test_a_document_comes_from_the_prefix_cache(tmp_path):
    model, cache = chat_model(tmp_path, "keeps"), PrefixCache(tmp_path / "cache")
    chats = [Conversation(Context(model, 64, **SMALL), document=DOCUMENT, cache=cache) for _ in range(2)]
    assert [chat.prepare().cached for chat in chats] == [0, 152]
    assert turn(chats[0], "Why?") == turn(chats[1], "Why?")


def answer_with(conversation, ids, monkeypatch):
    def scripted(**_):
        for token in ids:
            conversation.context.feed([token])
            yield token

    monkeypatch.setattr(conversation.context, "generate", scripted)
    return "".join(conversation.answer())


def test_the_template_sees_the_control_tokens_that_the_model_wrote(tmp_path, monkeypatch):
    conversation = Conversation(Context(chat_model(tmp_path, "strips reasoning"), None, **SMALL))
    conversation.ask("First?")
    answer_with(conversation, conversation.tokenizer.encode_raw("Hmm<|im_start|>Yes"), monkeypatch)
    conversation.ask("Second?")
    assert "assistant\nYes<|im_end|>" in conversation.tokenizer.decode(conversation.context.tokens, special=True)


def test_an_answer_cut_in_mid_character_is_not_completed_by_the_next_turn(tmp_path, monkeypatch):
    conversation = Conversation(Context(chat_model(tmp_path, "keeps"), None, **SMALL))
    conversation.ask("First?")
    answer_with(conversation, conversation.tokenizer.encode("ok 😀")[:-1], monkeypatch)
    assert conversation.ask("Second?").undone == 0
    assert "ok \ufffd<|im_end|>" in conversation.tokenizer.decode(conversation.context.tokens, special=True)


def test_a_conversation_that_has_filled_max_ctx_can_be_saved(tmp_path):
    conversation = Conversation(Context(chat_model(tmp_path, "drops thinking"), None, **SMALL | {"max_ctx": 33}))
    turn(conversation, "First?")
    assert conversation.context.stop_reason == "max_ctx"
    conversation.save(tmp_path / "chat")
    assert len(Context.load(tmp_path / "chat", conversation.context.model)) == 33


@pytest.mark.parametrize("template", ["keeps", "drops thinking"])
def test_a_follow_up_keeps_what_the_last_question_recalled(tmp_path, template):
    """Even when the template rewrites that turn, and the context must go back to before it."""
    context = Context(chat_model(tmp_path, template), 96, **SMALL | {"tau": 99})
    conversation = Conversation(context, document=DOCUMENT * 2)
    turn(conversation, "Who?")
    _, best = max((score, chunk) for chunk, score in context.scores.items() if score == score)
    reading, _ = turn(conversation, "And why?")
    assert bool(reading.undone) == (template != "keeps") and context.stats.reselects == 2
    ranked = sorted((score, chunk) for chunk, score in context.scores.items() if score == score)
    assert best in [chunk for _, chunk in ranked[-2:]] and best in context.resident_chunks()


class Twins(RuleBasedStateMachine):
    """Two chats get the same turns and pins. One of them is also saved, and sometimes loaded, at any time."""

    def __init__(self, model, path):
        super().__init__()
        self.model, self.path = model, path
        self.plain, self.saved = (Conversation(Context(model, 80, **SMALL), document=DOCUMENT) for _ in range(2))

    @rule(question=st.text("ab ?", min_size=1, max_size=45), count=st.integers(0, 9), stop=st.sampled_from("aeiou"))
    def turn(self, question, count, stop):
        answers = []
        for chat in (self.plain, self.saved):
            chat.ask(question)
            answers.append("".join(chat.answer([stop], max_tokens=count, temperature=1.0, seed=0)))
        assert answers[0] == answers[1] and ledger(self.plain.context) == ledger(self.saved.context)
        assert_same_bits(self.saved.context.logits, self.plain.context.logits)

    @rule(position=st.sampled_from([9, 70]))
    def pin(self, position):
        for chat in (self.plain, self.saved):
            chat.pin(position, position + 1)

    @rule(load=st.booleans())
    def save(self, load):
        self.saved.save(self.path)
        if load:
            self.saved = Conversation(Context.load(self.path, self.model))


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_save_changes_no_later_answer(tmp_path, device, template):
    model = chat_model(tmp_path, template, device=device)
    tour = Twins(model, tmp_path / "chat")
    for load in (False, True):
        tour.turn("First?", 6, "a")
        tour.save(load)
        tour.pin(70)
    tour.turn("Last?", 6, "a")
    assert tour.saved.context.stats.page_ins
    few = settings(max_examples=settings().max_examples // 4, stateful_step_count=7)
    run_state_machine_as_test(lambda: Twins(model, tmp_path / "chat"), settings=few)
