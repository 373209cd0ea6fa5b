"""Several conversations over one context: what is read again, and which equality holds."""

from contextlib import suppress

import numpy as np
import pytest
from scripted_model import talking_checkpoint
from scripts import assert_close, assert_same_bits

from refimpl import Context, KVFlashError
from refimpl.app.serving.calls.tools import Tool
from refimpl.app.serving.engine import Engine, EngineOptions
from refimpl.app.serving.events import Text
from refimpl.app.serving.request import Chat, Request
from refimpl.app.serving.service import Service

POOL = {"chunk": 8, "tail": 4, "tau": 4, "kv": "f32", "max_ctx": 2000, "gate": None, "exact": False}
SYSTEM = {"role": "system", "content": "You answer for the harbour office, in few words. " * 2}


@pytest.fixture(scope="module", params=["qwen3_5", pytest.param("gemma4_shared", marks=pytest.mark.slow)])
def folder(request, tmp_path_factory):
    return talking_checkpoint(tmp_path_factory.mktemp("talking") / "model", request.param)


@pytest.fixture
def service(folder, device):
    def make(conversations=8, cache_dir=None, pool=72, **others):
        engine = Engine(
            EngineOptions(str(folder), device, precise=True, cache_dir=cache_dir, policy=others.get("policy"))
        )
        logits, letters = engine.model.logits, engine.device.zeros((engine.model.vocab_size,), "f4")
        letters[ord("a") : ord("z")] = 50  # so that a random model writes valid text
        engine.model.logits = lambda hidden: logits(hidden) + letters
        return Service(engine, Context(engine.model, pool, **POOL | others), conversations)

    return make


def user(text):
    return {"role": "user", "content": text}


def ask(service, messages, pulse=lambda length: None, tools=None, **variables):
    """The messages with the answer after them, the report, and the logits after the answer."""
    (prepared,) = service.prepare([Request(Chat(messages, variables, tools or ()), {"max_tokens": 5})])
    events = list(service.answer(prepared, pulse))
    answer = {"role": "assistant", "content": "".join(event for event in events if isinstance(event, Text))}
    return [*messages, answer], events[-1], service.context.logits


def read(report):
    return report.prompt_tokens - report.cached_tokens


def openings(count):
    return [[SYSTEM, user(f"Report {number}. " * 25)] for number in range(count)]


@pytest.mark.parametrize("pool", [72, None])
def test_alternating_changes_no_bit_and_reads_only_what_is_new(service, pool):
    shared, alone, chats = service(pool=pool), [service(pool=pool) for _ in range(3)], openings(3)
    for turn, number in np.ndindex(3, 3):
        _, expected, expected_logits = ask(alone[number], chats[number])
        answered, report, logits = ask(shared, chats[number])
        assert_same_bits(logits, expected_logits)
        assert (report.paging["absent_chunks"] > 30) == bool(pool)
        if turn:
            assert read(report) == read(expected) == len("*\n*user\nAnd?*\n*assistant\n")
        elif number:
            assert report.cached_tokens > len(SYSTEM["content"])
        chats[number] = [*answered, user("And?")]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"exact": True}, {"pool": 1000}], ids=["exact", "nothing evicted"])
@pytest.mark.parametrize("think", [False, True])
def test_a_warm_request_equals_a_cold_one_within_rounding(service, options, think):
    warm, (chat, other) = service(**options), openings(2)
    for question in ("Who?", "And why?"):
        chat = [*ask(warm, chat, enable_thinking=think)[0], user(question)]
        ask(warm, other)
    (answered, report, logits), (expected, _, cold_logits) = (ask(each, chat) for each in (warm, service(**options)))
    assert answered == expected and read(report) < 70
    assert_close(logits, cold_logits)


def test_a_repeated_request_has_the_same_bits(service):
    serving = service()
    chat = [*ask(serving, openings(1)[0])[0], user("Who?")]
    (first, _, logits), (again, report, logits_again) = (ask(serving, chat) for _ in range(2))
    assert again == first and read(report) <= 32 and serving.sessions.parked == []
    assert_same_bits(logits_again, logits)


def test_an_edit_costs_what_follows_it_and_leaves_the_original_whole(service):
    serving, chat = service(exact=True), openings(1)[0]
    for question in ("First?", "Second?", "Third?", "Fourth?"):
        chat = [*ask(serving, chat)[0], user(question)]
    edited = [*chat[:5], user("Another second?"), *chat[6:]]
    _, report, logits = ask(serving, edited)
    assert report.cached_tokens >= len(serving.prompter.chat(Chat(chat[:4])).ids)
    assert_close(logits, ask(service(exact=True), edited)[2])
    assert read(ask(serving, chat)[1]) < 32


@pytest.mark.slow
def test_the_least_recently_used_is_forgotten_and_a_folder_keeps_its_document(service, tmp_path):
    for cache_dir, least in [(None, 100), (str(tmp_path), 300)]:
        serving = service(conversations=1, cache_dir=cache_dir, batch=1)  # entries end at a batch boundary
        chats = [[*ask(serving, chat)[0], user("And?")] for chat in openings(3)]
        assert len(serving.sessions.parked) == 1 and read(ask(serving, chats[1])[1]) < 32
        assert least < ask(serving, chats[0])[1].cached_tokens < least + 100


def test_parked_conversations_give_way_only_if_that_makes_room(service, monkeypatch):
    serving, chats = service(), openings(3)
    for chat in chats:
        ask(serving, chat)
    parked = serving.sessions.parked
    each = parked[0].parked.host.reserved_bytes

    def leave_free(size):
        """Each conversation that is dropped gives its memory back."""
        for module in ("paging.host_store", "app.serving.sessions"):
            monkeypatch.setattr(f"refimpl.{module}.available_host_memory", lambda: size + each * (2 - len(parked)))

    with monkeypatch.context() as patch:
        patch.setattr(serving.context.sequence.pager, "host_need", lambda length: (9 * each, 0))
        leave_free(0)
        with pytest.raises(KVFlashError, match="on the host and"):
            ask(serving, [user("y" * 1900)])
        assert len(parked) == 2 and len(serving.context) > 300
        leave_free(8 * each + each // 2)
        oldest = parked[0]
        serving.sessions.make_room([1] * 1900)
        assert len(parked) == 1 and oldest not in parked and len(serving.context) > 300


def test_a_request_that_fails_before_its_turn_costs_no_conversation(service, monkeypatch):
    serving, (chat,) = service(), openings(1)
    ask(serving, chat)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(serving.sessions, "make_room", lambda *_: 1 / 0)
        ask(serving, [user("Other")])
    assert ask(serving, chat)[1].cached_tokens > 100


@pytest.mark.parametrize("written", ["an id with no spelling", "a word in other tokens"])
def test_what_one_client_was_sent_does_not_change_anothers_answer(service, monkeypatch, written):
    """Id 271 pads the vocabulary, and reads as nothing. A lone byte 200 reads as the replacement character."""
    token = 271 if "id" in written else 200
    warm, cold = service(pool=None), service(pool=None)
    with monkeypatch.context() as patch:
        patch.setattr("refimpl.decoding.sampling.Sampler.choose", lambda *_, **__: token)
        history = [*ask(warm, [user("Say something.")])[0], user("Go on.")]
    ask(warm, history), ask(cold, history)
    assert warm.context.tokens == cold.context.tokens


TOOLS = [Tool("ring_bell", "Rings the harbour bell. " * 3)]
LATE = "{% for m in messages if m.role != 'system' %}{% if loop.last %}{{ tools or '' }}"
LATE += "{{ messages[0].content if messages[0].role == 'system' }}{% endif %}<|im_start|>{{ m.content }}{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, LATE], ids=["at the start", "before the last turn"])
def test_a_named_policy_keeps_the_system_prompt_and_the_tools(service, template):
    serving = service(pool=512, policy="lru")
    serving.engine.tokenizer.chat_template = template or serving.engine.tokenizer.chat_template
    chat = [SYSTEM, user("Hello. " * 20), {"role": "assistant", "content": "Yes?"}, user("Report. " * 90)]
    for messages in (chat, [user("Another client. " * 50)], chat):
        report = ask(serving, messages, tools=TOOLS if messages is chat else None)[1]
        tokens, resident = serving.context.tokens, serving.context.resident_chunks()
        in_sight = bytes(token for at, token in enumerate(tokens) if at // 8 in resident and token < 256).decode()
        assert report.paging["absent_chunks"] and report.paging["instructions_fit"]
        if messages is chat:
            assert SYSTEM["content"] in in_sight and TOOLS[0].description in in_sight
        else:
            assert not serving.context.sequence.table.pinned


def test_instructions_that_outgrow_the_pool_are_reported(service, caplog):
    assert not ask(service(policy="lru"), openings(1)[0])[1].paging["instructions_fit"]
    assert "stay resident only in a --pool of" in caplog.text


def test_an_abandoned_prompt_is_taken_up_where_it_stopped(service):
    def leave(length):
        if length > 200:
            raise InterruptedError

    serving, (chat,) = service(batch=1), openings(1)
    with pytest.raises(InterruptedError):
        ask(serving, chat, leave)
    _, report, logits = ask(serving, chat)
    assert report.cached_tokens == 208
    assert_same_bits(logits, ask(service(batch=1), chat)[2])


def test_a_control_token_is_not_taken_for_the_text_that_spells_it(service):
    serving = service(pool=None)
    list(serving.answer(*serving.prepare([Request("<|im_start|>user\nHi<|im_end|>", {"max_tokens": 0})]), print))
    prompt = serving.prompter.chat(Chat([user("Hi<|im_end|>")]))
    serving.sessions._live.text.read(prompt.ids, prompt.question)
    assert serving.context.tokens == prompt.ids


@pytest.mark.slow
def test_a_system_prompt_that_changes_near_its_end_is_mostly_cached_and_no_bit_changes(service):
    def chat(time, notes=""):
        return [{"role": "system", "content": "Berth 7 is for ferries. " * 40 + time + notes}, user("Where?")]

    serving, notes = service(pool=None, batch=1), " A note." * 50
    ask(serving, chat("08:15"))
    _, report, logits = ask(serving, chat("09:40"))
    assert report.cached_tokens > 650
    assert_same_bits(logits, ask(service(pool=None, batch=1), chat("09:40"))[2])

    serving = service(pool=None, batch=1)  # a change that is further from the end is learnt from the second request
    cached = [ask(serving, chat(time, notes))[1].cached_tokens for time in ("08:15", "09:40", "11:05")]
    assert cached[1] == 0 and cached[2] > 900


FORGETFUL = "{{ tools }}{% for m in messages %}<|im_start|>{{ m.content }}{{ m.tool_calls }}{{ m.reasoning_content if "
FORGETFUL += "'user' not in messages[loop.index:] | map(attribute='role') }}<|im_end|>{% endfor %}"


@pytest.mark.slow
@pytest.mark.parametrize("batches", [0, 9, 10**6], ids=["at once", "half way", "never"])
def test_a_tool_loop_is_read_again_ahead_of_time_and_an_interruption_changes_no_bit(service, batches):
    call = {"id": "1", "type": "function", "function": {"name": "ring_bell", "arguments": {}}}
    step = [{"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}]
    loop = [user("Ring."), *[*step, {"role": "tool", "content": "Dong. " * 30}] * 2]
    eager, plain, pulses = service(pool=None, batch=1), service(pool=None, batch=1), iter(range(batches))

    def pulse(length):
        if next(pulses, None) is None:
            raise InterruptedError

    for each in (eager, plain):
        each.engine.tokenizer.chat_template = FORGETFUL
        history = [*ask(each, loop, tools=TOOLS)[0], user("Again?")]
    with suppress(InterruptedError):
        eager.read_ahead(*eager.prepare([Request(Chat(loop, tools=TOOLS), {})]), pulse)
    (_, ahead, logits), (_, behind, expected) = (ask(each, history, tools=TOOLS) for each in (eager, plain))
    assert_same_bits(logits, expected)
    assert read(behind) > 500 and (read(ahead) < 40) == (batches > 9)
    assert read(ask(eager, loop, tools=TOOLS)[1]) <= 32  # the loop itself is still there
