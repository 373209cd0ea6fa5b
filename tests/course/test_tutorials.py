"""Every lesson runs as a learner would run it, every solution passes, and wrong answers get their hints."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_checkpoints import SMOLLM

from refimpl import load_model

TUTORIALS = Path(__file__).parents[2] / "tutorials"
LESSONS = sorted(TUTORIALS.glob("*/[0-9]*.py"))
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: f"{path.parent.name}-{path.stem}")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def printed_by(script, folder, **variables):
    environment = os.environ | {"MPLBACKEND": "Agg", "TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"} | variables
    run = subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "Warning" not in run.stderr, run.stderr
    return run.stdout


@each_lesson
def test_a_lesson_has_its_parts_and_its_solution(lesson):
    source = lesson.read_text(encoding="utf-8")
    assert all(part in source for part in ["?**", "**Predict.**", "show()", "## Break it", "## Exercise"])
    assert [link for link in re.findall(r"\]\((\.[^)#]+)", source) if not (lesson.parent / link).exists()] == []
    assert (lesson.parent / "solutions" / lesson.name).exists()
    assert re.findall(r"^# ## (.*)", source, re.MULTILINE)[-1] == "Read next" and "](../../" in source
    assert f"\n# # {int(lesson.name[:2])}. " in source


def test_the_index_lists_every_lesson_in_order():
    listed = re.findall(r"^\| \d+ \| \[.*?\]\((.*?)\)", (TUTORIALS / "README.md").read_text(encoding="utf-8"), re.M)
    for part in {lesson.parent for lesson in LESSONS}:
        in_part = [TUTORIALS / link for link in listed if link.startswith(part.name)]
        assert in_part == [lesson for lesson in LESSONS if lesson.parent == part]


@each_lesson
def test_each_prediction_is_followed_by_a_folded_answer(lesson):
    cells = re.split(r"^# %%", lesson.read_text(encoding="utf-8"), flags=re.MULTILINE)
    is_answer = ['"answer"' in cell.partition("\n")[0] for cell in cells]
    for cell, folded, next_is_folded in zip(cells, is_answer, is_answer[1:], strict=False):
        assert next_is_folded or "**Predict.**" not in cell, cell
        assert not (folded and ("**Predict.**" in cell or "\n# ## " in cell)), cell


@pytest.mark.slow
@each_lesson
def test_a_lesson_runs_from_any_folder_with_no_gpu_and_no_download(lesson, tmp_path):
    empty = str(tmp_path / "no-models")
    printed = printed_by(lesson, tmp_path, HF_HOME=empty, HF_HUB_CACHE=empty, CUDA_VISIBLE_DEVICES="")
    source = lesson.read_text(encoding="utf-8")
    assert printed.count("Skipped") == source.count("real_model()") + source.count("run_on_a_gpu(")
    assert re.search(r"^Not yet: .*\n( .*\n)*\Z", printed, re.MULTILINE)
    assert list(tmp_path.glob("kvflash-pictures-*/*.png"))


@pytest.mark.real_model
@pytest.mark.parametrize("lesson", [path for path in LESSONS if "real_model()" in path.read_text(encoding="utf-8")])
def test_the_cells_for_the_real_model(lesson, tmp_path):
    load_model(SMOLLM)
    assert "Skipped" not in printed_by(lesson, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("lesson", [path for path in LESSONS if "run_on_a_gpu(" in path.read_text(encoding="utf-8")])
def test_the_cells_for_a_gpu(lesson, tmp_path):
    pytest.importorskip("torch")
    assert "Skipped" not in printed_by(lesson, tmp_path)


@pytest.mark.slow
@each_lesson
def test_its_solution_is_right(lesson, tmp_path):
    assert printed_by(lesson.parent / "solutions" / lesson.name, tmp_path).splitlines()[-1] == "Right."


TEXT_ORDER = (TUTORIALS / "paging/solutions/04_moving_rows.py").read_text(encoding="utf-8").split("position))\n")[1]
TEXT_ORDER = TEXT_ORDER.partition("\n\n")[0]
SLOT_ORDER = """\
    scores = scale * keys[slots].astype(float) @ query
    weights = np.exp(scores - scores.max())
    return (weights @ values[slots] / weights.sum())"""
MATCHES, FITS = "before_the_window[: len(entry)] == entry", "len(entry) <= len(before_the_window)"
LOG_OF_BOTH = "np.logaddexp(log_mass, other_log_mass)"
MISTAKES = [
    ("cache_cost", "32 + 2", "32", "q8_0"),
    ("page_table", " and position < table.length", "", "should give -1"),
    ("masks", "(held >= 0) & ", "", "slot of -1"),
    ("masks", " - scores.max()", "", "-110"),
    ("masks", "weights @ values[slots]", "np.bincount(slots, weights, 24) @ values", "NaN"),
    ("moving_rows", "np.argsort(held[slots])", ":", "In what order"),
    ("quantised_kv", "np.sign(steps) * np.floor(np.abs(steps) + 0.5)", "np.round(steps)", "q8_0-"),
    ("what_is_paged", "kv_heads", "query_heads", "tiny llama"),
    ("choosing_what_to_keep", "**8", "", "outvote"),
    slow("your_own_policy", " * scales", "", "should answer 90%"),
    ("your_own_policy", "np.packbits(keys > 0, axis=1)", "keys", "48 at most"),
    ("property_testing", "(0, 0) if", "(1, -math.inf) if", "the last call breaks"),
    ("snapshots", "prompt[:-window]", "prompt", "lookahead"),
    ("speculation", ", countdown) - 1", ", 99) - 1", "the engine asks for"),
    ("property_testing", "self.chunks - 1 - self.tail", "self.chunks - self.tail", "rule `"),
    ("one_token", "head // group]", "head % 2]", "not h % G"),
    ("one_token", "scale * keys", "keys", "not multiplied by `scale`"),
    ("one_token", " / weights.sum()", "", "add up to 1"),
    ("one_token", " - scores.max()", "", "its own largest"),
    ("one_token", "    return out", "    pass", "`return` missing"),
    ("rope", "x.copy()", "x", "computed from the new a"),
    ("rope", "position * frequencies", "-position * frequencies", "the wrong way"),
    ("rope", "gain * ", "", "multiplied by `gain`"),
    ("rope", "return out", "return out[:, : 2 * pairs]", "8 of 12 dimensions turning, the result should have"),
    ("delta_rule", "v - k @ faded", "v", "as linear attention does"),
    ("delta_rule", "k @ faded", "k @ memory", "before the fading"),
    ("delta_rule", "q @ corrected", "q @ faded", "before the write"),
    ("delta_rule", "faded = decay * memory", "faded = memory; faded *= decay", "the caller's memory"),
    ("delta_rule", "beta * error", "7 * error", "not by any of the usual slips"),
    ("gated_deltanet", "h // (heads // key_heads)", "h % key_heads", "not np.tile"),
    ("gated_deltanet", "np.exp(a_log)", "a_log", "is a logarithm"),
    ("gated_deltanet", "unit(q) / np.sqrt(key_size), unit(k)", "unit(q), k", "its length.\n    And once q"),
    ("gated_deltanet", ".sum(axis", ".mean(axis", "as in RMSNorm"),
    ("gated_deltanet", "state.copy()", "np.zeros_like(state)", "starts from zeros"),
    ("gated_deltanet", "state.copy()", "state", "Work on a copy"),
    ("gated_deltanet", "return out, memory", "return out, state", "the old one"),
    ("experts", "-(scores + bias)", "scores + bias", "the lowest scores"),
    ("experts", "scores + bias", "logits + bias", "added to the logits"),
    ("experts", "return chosen,", "scores = scores + bias; return chosen,", "got into the shares"),
    ("experts", " / scores[chosen].sum()", "", "add up to 1"),
    ("windows_and_sharing", ".window + 1", ".window", "the query's own is one of them"),
    ("windows_and_sharing", "layout[owner], Sliding", "layout[layer], Sliding", "source's window"),
    ("qwen", "reshape(6, 2, 32).swapaxes(0, 1)", "reshape(2, 6, 32)", "for each head in turn"),
    ("qwen", "(1 + weight)", "weight", "less 1"),
    ("qwen", "axis=-1, ", "", "all the heads at once"),
    ("gemma", 'norm("pre_feedforward", h)', "h", "usual slips"),
    ("gemma", ' * w["layer_scalar"]', "", "multiplied by `layer_scalar`"),
    ("gemma", 'h + norm("post_feedforward", update)', "h + update", "should go through"),
    ("laguna", ' + w["experts.e_score_correction_bias"]', "", "plays no part"),
    ("laguna", 'routed + mlp("shared_expert")', '(routed + mlp("shared_expert"))', "not for the shared one"),
    slow("cache_cost", "kv_heads * slots", "kv_heads * 24", "slots=40"),
    slow("page_table", "block == slot // table.chunk", "block == min(slot // table.chunk, 5)", "of 3 each"),
    slow("masks", "scores.max()", "scores.min()", "thousands apart"),
    slow("masks", "scores.max()", "scores.mean()", "thousands apart"),
    slow("masks", "scores.max()", "scores[0]", "thousands apart"),
    slow("masks", "scores.max()", "scores[-1]", "thousands apart"),
    slow("masks", "scale * keys", "0.125 * keys", "another `position` and `scale`"),
    slow("masks", "held <= position", "held <= 25", "another `position` and `scale`"),
    slow("moving_rows", TEXT_ORDER, f"{SLOT_ORDER}.astype(np.float32)", "values that cancel"),
    slow("moving_rows", TEXT_ORDER, f"{SLOT_ORDER}.round(6)", "values that cancel"),
    slow("what_is_paged", "2 * 4 * layer.heads.kv_heads", "4 * layer.heads.query_heads", "llama with"),
    slow("what_is_paged", "layer.heads.size", "32", "llama with"),
    slow("choosing_what_to_keep", "own[:-1]", "(own * (own == own.max()))[:-1]", "on random shares"),
    slow("choosing_what_to_keep", "np.maximum(own,", "np.maximum(np.append(0, own[1:]),", "chunk 0 should get"),
    slow("snapshots", MATCHES, f"{FITS} and (entry[0], entry[-1]) == (prompt[0], prompt[len(entry) - 1])", "middle"),
    slow("snapshots", MATCHES, f"{FITS} and all(token in prompt for token in entry)", "same order"),
    slow("snapshots", "prompt[:-window]", "prompt[: 1 - window]", "even one token"),
    slow("snapshots", "prompt[:-window]", "prompt[:-8]", "`window` is 3"),
    slow("speculation", "chunk - position % chunk", "4 - position % 4", "chunk=6"),
    slow("exact_mode", "np.exp(log_mass - both) * mixed", "mixed / 2", "its share"),
    slow("exact_mode", "other_mixed, both", "other_mixed, max(log_mass, other_log_mass)", "SUM of both"),
    slow("exact_mode", LOG_OF_BOTH, "np.log(np.exp(log_mass) + np.exp(other_log_mass))", "about 1,000"),
    slow("exact_mode", LOG_OF_BOTH, "log_mass + np.log1p(np.exp(other_log_mass - log_mass))", "1,000 above"),
    slow("exact_mode", LOG_OF_BOTH, "other_log_mass + np.log1p(np.exp(log_mass - other_log_mass))", "1,000 above"),
    slow("one_token", "len(q) // keys.shape[1]", "len(q) // 2", "not for 3"),
    slow("one_token", "scores.max()", "scores.mean()", "its own largest"),
    slow("delta_rule", "decay * memory", "0.8 * memory", "decay=0.3"),
    slow("gated_deltanet", "(heads // key_heads)", "3", "not when 2 do"),
    slow("experts", "[:top_k]", "[:3]", "with top_k=2"),
    slow("experts", "weights / weights.sum()", "weights", "softmax with a bias"),
    slow("laguna", "[:top_k]", "[:3]", "top_k=2"),
    slow("laguna", "routed_scale * routed", "2.5 * routed", "routed_scale=1.5"),
    slow("relocation", "np.array_equal(one, two)", "np.allclose(one, two, atol=1e-3)", "a tolerance?"),
    slow("relocation", ', "q8_0", "q4_0"', "", "quantised"),
    slow("relocation", "lookahead=True, ", "", "many recalls"),
    ("relocation", "np.array_equal(one, two)", "one == two", "no bug planted. ValueError"),
    slow("pooled_is_full", "list(MODELS)", '["plain", "windows"]', "hybrid model"),
    slow("pooled_is_full", "assert np.array_equal(pooled[:fits], full)", "pass", "the full cache too"),
]


def test_every_solution_outside_the_simulator_has_a_wrong_twin():
    """Those that need the simulator have theirs in tests/kernels."""
    solutions = [path for path in TUTORIALS.glob("*/solutions/*.py") if "CUDASIM" not in path.read_text("utf-8")]
    assert {path.stem[3:] for path in solutions} == {getattr(case, "values", case)[0] for case in MISTAKES}


@pytest.mark.parametrize(("lesson", "right", "wrong", "hint"), MISTAKES)
def test_a_mistake_gets_its_hint(tmp_path, capsys, lesson, right, wrong, hint):
    (solution,) = TUTORIALS.glob(f"*/solutions/[0-9][0-9]_{lesson}.py")
    source = solution.read_text(encoding="utf-8")
    assert right in source
    (tmp_path / "answer.py").write_text(source.replace(right, wrong), encoding="utf-8")
    runpy.run_path(str(tmp_path / "answer.py"))
    printed = capsys.readouterr().out
    assert hint in printed.partition("Not yet: ")[2], printed
