"""Every lesson runs as a learner would run it, every solution passes, and wrong answers get their hints."""

import compileall
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from tiny_checkpoints import FIXTURES, SMOLLM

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
    assert all(part in source for part in ["?**", "**Predict.**", "show(", "## Break it", "## Exercise"])
    assert [link for link in re.findall(r"\]\((\.[^)#]+)", source) if not (lesson.parent / link).exists()] == []
    assert (lesson.parent / "solutions" / lesson.name).exists()
    assert re.findall(r"^# ## (.*)", source, re.MULTILINE)[-1] == "Read next" and "](../../" in source
    assert f"\n# # {int(lesson.name[:2])}. " in source


def test_the_index_lists_every_lesson_in_order():
    listed = re.findall(r"^\| \d+ \| \[.*?\]\((.*?)\)", (TUTORIALS / "README.md").read_text(encoding="utf-8"), re.M)
    for part in {lesson.parent for lesson in LESSONS}:
        in_part = [TUTORIALS / link for link in listed if link.startswith(part.name)]
        assert in_part == [lesson for lesson in LESSONS if lesson.parent == part]


def test_the_glossary_leads_to_lessons_and_each_part_leads_to_it():
    links = re.findall(r"\]\(([^)#]+)", (TUTORIALS / "glossary.md").read_text(encoding="utf-8"))
    assert links and [link for link in links if not (TUTORIALS / link).exists()] == []
    assert all("(../glossary.md)" in lesson.read_text(encoding="utf-8") for lesson in TUTORIALS.glob("*/01_*.py"))


def test_the_lesson_on_measuring_quotes_the_manuals_figures():
    lesson = (TUTORIALS / "kernels/09_measuring.py").read_text(encoding="utf-8")
    manual = "".join(
        (TUTORIALS.parent / "docs" / page).read_text("utf-8") for page in ("performance.md", "quantised.md")
    )
    quoted = [*re.findall(r"operations, ([\d.]+)\),", lesson), "3.01", "765", "370", "200", "54.7", "51.2"]
    for text in (lesson, manual.replace(",", "")):
        assert len(quoted) == 11 and set(quoted) <= set(re.findall(r"\d+(?:\.\d+)?", text))


@each_lesson
def test_each_prediction_is_followed_by_a_folded_answer(lesson):
    cells = re.split(r"^# %%", lesson.read_text(encoding="utf-8"), flags=re.MULTILINE)
    is_answer = ['"answer"' in cell.partition("\n")[0] for cell in cells]
    for cell, folded, next_is_folded in zip(cells, is_answer, is_answer[1:], strict=False):
        assert next_is_folded or "**Predict.**" not in cell, cell
        assert not (folded and ("**Predict.**" in cell or "\n# ## " in cell)), cell


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The files that a wheel would hold, away from the clone."""
    folder = tmp_path_factory.mktemp("installed")
    build = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", folder]
    subprocess.run(build, cwd=TUTORIALS.parent, check=True, capture_output=True)
    compileall.compile_dir(folder, quiet=1)  # once, as pip does, and not in every lesson's process
    return folder


@pytest.mark.slow
def test_an_installed_package_has_the_fixtures_and_finds_answers_beside_the_lesson(installed, tmp_path):
    shutil.copy(TUTORIALS / "models/solutions/02_rope.py", tmp_path)
    lines = ["from refimpl.course import fixtures, my_ops", "print(fixtures.CHECKPOINTS)", "my_ops.my_ops()"]
    (tmp_path / "lesson.py").write_text("\n".join(lines))
    folder, *ops = printed_by(tmp_path / "lesson.py", installed, PYTHONPATH=str(installed)).splitlines()
    assert ops[:2] == ["attention     is ours, as 01_one_token is not in this folder", "rope          is yours"]
    shipped, kept = ({path.relative_to(top) for path in top.rglob("*")} for top in (Path(folder), FIXTURES / "models"))
    assert Path(folder).is_relative_to(installed) and shipped == kept


@pytest.mark.slow
@each_lesson
def test_a_lesson_runs_from_any_folder_with_no_gpu_and_no_download(lesson, installed, tmp_path):
    """And with no clone."""
    empty = str(tmp_path / "no-models")
    variables = {"HF_HOME": empty, "HF_HUB_CACHE": empty, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(installed)}
    printed = printed_by(shutil.copy(lesson, tmp_path), tmp_path, **variables)
    source = lesson.read_text(encoding="utf-8")
    assert printed.count("Skipped") == source.count("real_model()") + source.count("_on_a_gpu(")
    assert re.search(r"^Not yet: .*\n( .*\n)*\Z", printed, re.MULTILINE)
    descriptions = []
    for picture in tmp_path.glob("kvflash-pictures-*/*.png"):
        with Image.open(picture) as image:
            descriptions.append(image.info["Description"])
    assert len(set(descriptions)) == len(descriptions) and min(map(len, descriptions)) > 20, descriptions


@pytest.mark.real_model
@pytest.mark.parametrize("lesson", [path for path in LESSONS if "real_model()" in path.read_text(encoding="utf-8")])
def test_the_cells_for_the_real_model(lesson, tmp_path):
    load_model(SMOLLM)
    assert "Skipped" not in printed_by(lesson, tmp_path)


@pytest.mark.real_model
def test_the_capstones_engine_answers_on_every_model(tmp_path):
    load_model(SMOLLM)
    lesson, solution = (
        (TUTORIALS / part / "01_your_engine.py").read_text("utf-8") for part in ("capstone", "capstone/solutions")
    )
    answer = solution[solution.index("def partial_attention") : solution.index("print(")]
    (tmp_path / "solved.py").write_text(lesson.replace("def answer(", f"{answer}def answer("), "utf-8")
    printed = printed_by(tmp_path / "solved.py", tmp_path)
    assert printed.count("? the pilot bows .") == 7 and printed.count("My cat is called Biscuit") == 2, printed


@pytest.mark.gpu
@pytest.mark.parametrize("lesson", [path for path in LESSONS if "_on_a_gpu(" in path.read_text(encoding="utf-8")])
def test_the_cells_for_a_gpu(lesson, tmp_path):
    pytest.importorskip("torch")
    assert "Skipped" not in printed_by(lesson, tmp_path)


@pytest.mark.slow
@each_lesson
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_its_solution_is_right(lesson, tmp_path, capsys):
    solution = lesson.parent / "solutions" / lesson.name
    if re.search("CUDASIM|hypothesis", solution.read_text("utf-8")) or lesson.parent.name in ("kernels", "testing"):
        # They need the simulator, or Hypothesis without our profile.
        printed = printed_by(solution, tmp_path)
    else:
        runpy.run_path(str(solution))
        printed = capsys.readouterr().out
    assert printed.splitlines()[-1] == "Right." and "Not yet" not in printed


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
    slow("text_to_reply", "logits.argmax()", "(logits + noise).argmax()", "whatever the noise"),
    slow("text_to_reply", "(scaled[kept] +", "(np.exp(scaled[kept]) +", "not to the probabilities"),
    slow("text_to_reply", "logits / temperature", "logits * temperature", "Divide the logits"),
    slow("text_to_reply", "[:top_k]", "", "Only the `top_k`"),
    slow("text_to_reply", " - chances < top_p", " <= max(top_p, chances[0]) + 1e-9", "takes the sum to `top_p`"),
    slow("text_to_reply", "weights.sum()", "np.exp(scaled - scaled.max()).sum()", "after the temperature and top-k"),
    slow("text_to_reply", "scaled[best] - scaled.max()", "np.minimum(scaled[best], 700)", "near 1,000"),
    slow("words_in_words_out", "1 + 53", "53", "the fact is in 10"),
    slow("words_in_words_out", "1 + 53", "55", "smaller pool will do"),
    slow("inside_a_trained_model", "own[:, position]", "own.max(axis=1)", "own position"),
    slow("inside_a_trained_model", "np.mean(on_the_deed", "np.max(on_the_deed", "Average over"),
    slow("inside_a_trained_model", "np.mean(on_the_deed, axis=0).argmax()", "2", "in the trained"),
    slow("your_engine", ".copy()", "", "needs a copy"),
    slow(
        "your_engine",
        "self.pool[block] = self.host[chunk]",
        "self.pool[block, :, 0] = self.host[chunk][:, 0]",
        "all of",
    ),
    slow("your_engine", "values in pieces:", "values in list(pieces):", "before asking for the next"),
    slow("your_engine", "np.exp(own_log_mass - both) * own", "own", "share of the mass"),
    slow(
        "your_engine",
        "np.logaddexp(log_mass, own_log_mass)",
        "np.log(np.exp(log_mass) + np.exp(own_log_mass))",
        "apart",
    ),
    slow("your_engine", "return shares.max(axis=0)", "return np.arange(shares.shape[1])", "not recalled"),
    slow("measuring", "keys * kv_heads", "keys * heads", "Memory binds"),
    slow("measuring", "(stored + in_and_out)", "stored", "Memory binds"),
    slow("measuring", "size * kv_bytes", "size * 2", "keys=500"),
    slow("measuring", "4 * queries * heads", "2 * queries * heads", "Arithmetic binds"),
    slow(
        "measuring", "max((stored + in_and_out) / memory_rate,", "((stored + in_and_out) / memory_rate +", "their sum"
    ),
    slow("stateful", "assert block not in self.block_of.values()", "pass", "Is a block empty"),
    slow("stateful", "self.block_of[chunk] = block", "pass", "no bug planted"),
    slow("your_own_engine", "-scores[chunk]", "scores[chunk]", "rule `"),
    slow("your_own_engine", "range(self.sinks, len", "range(1, len", "sinks=2"),
    slow("your_own_engine", 'self.log("reselect", scores=scores)', "return", "must begin with"),
    slow("your_own_engine", "held > position - window", "held >= position - window", "attention-window"),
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
