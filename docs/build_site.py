"""Build the manual and the executed lessons into build/site, with a notebook of each lesson. `make docs` runs this.

To preview some lessons, give patterns: python docs/build_site.py 'paging/02*'

A lesson's cells may be tagged. `answer` folds a cell away with its output, and `plot` folds only its code.
"""

import base64
import html
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import jupytext
import nbformat
from mkdocs.commands.build import build
from mkdocs.config import load_config
from nbclient import NotebookClient
from nbformat import NotebookNode
from traitlets.config import Config

ROOT = Path(__file__).resolve().parent.parent
PARTS = ["start", "models", "paging", "testing", "kernels", "capstone"]
LINK_TO_CODE = re.compile(r"\]\(([\w./]+)\.py\)")
RELATIVE_LINK = re.compile(r"\]\(([\w./-]+)(#[\w-]+)?\)")
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"
WELCOME = """\
<a class="md-button md-button--primary" href="tutorials/start/01_words_in_words_out.html">Begin the course</a>
<a class="md-button" href="tutorials/index.html">All the lessons</a>
"""


def executed(script: Path) -> NotebookNode:
    """Where it can, the kernel listens on private sockets and opens no port."""
    notebook = jupytext.read(script)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    with TemporaryDirectory() as folder:
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        client = NotebookClient(notebook, timeout=300, coalesce_streams=True, config=Config(KernelManager=sockets))
        return client.execute(cwd=folder)


def tagged(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def fenced(language: str, text: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def folded(kind: str, summary: str, text: str) -> str:
    return f'<details class="{kind}" markdown="1">\n<summary>{summary}</summary>\n\n{text}\n\n</details>'


def output_as_markdown(output: NotebookNode, stem: Path) -> str:
    """A picture or a stepper goes into a file of its own, named after `stem`."""
    if output.output_type == "stream":
        return fenced("text", output.text)
    if "image/png" in output.data:
        stem.with_suffix(".png").write_bytes(base64.b64decode(output.data["image/png"]))
        return f'<p><img alt="{html.escape(output.metadata["alt"])}" src="{stem.name}.png"></p>'
    if stepper := re.search(r'srcdoc="([^"]*)"', frame := output.data.get("text/html", "")):
        stem.with_suffix(".html").write_text(html.unescape(stepper[1]), encoding="utf-8")
        frame = frame.replace(stepper[0], f'src="{stem.name}.html"')
        return f"{frame}\n\n[Open this stepper on a page of its own]({stem.name}.html)"
    return output.data.get("text/markdown") or fenced("text", output.data["text/plain"])


def cell_as_markdown(cell: NotebookNode, stems: Iterator[Path]) -> str:
    if cell.cell_type == "markdown":
        return cell.source
    code = fenced("python", cell.source)
    if tagged(cell, "plot"):
        code = folded("quote", "The code that draws this", code)
    return "\n\n".join([code, *(output_as_markdown(output, next(stems)) for output in cell.outputs)])


def add_lesson(script: Path, source: Path) -> None:
    """Its page and its notebook."""
    print(f"running {script.relative_to(ROOT)}", flush=True)
    page, notebook = source / script.relative_to(ROOT).with_suffix(".md"), executed(script)
    page.parent.mkdir(parents=True, exist_ok=True)

    stems, pieces = (page.with_name(f"{script.stem}-{number}") for number in range(1, 1000)), []
    for is_answer, cells in groupby(notebook.cells, lambda cell: tagged(cell, "answer")):
        text = "\n\n".join(cell_as_markdown(cell, stems) for cell in cells)
        pieces.append(folded("question", "Run it and see", text) if is_answer else text)
    name = f"{script.stem}.ipynb"
    download = f'<a class="notebook" href="{name}" download="{name}">This lesson as a notebook</a>'
    pieces.append(f"{download} · [A solution](solutions/{script.name})")
    add_page(script, "\n\n".join(pieces), source)

    finish_notebook(notebook, script)
    nbformat.write(notebook, page.with_name(name))
    data = json.dumps(notebook).replace("<", "\\u003c")  # so that no text can end its element
    with page.open("a", encoding="utf-8") as file:  # for notebook.js
        file.write(f'\n<script id="notebook" type="application/json">{data}</script>\n')


def finish_notebook(notebook: NotebookNode, script: Path) -> None:
    """Fold its answers for JupyterLab, and make its links lead to other notebooks and to the site's pages."""

    def in_the_site(link: re.Match[str]) -> str:
        path = PurePosixPath(link[1])
        if path.suffix in (".py", ".md"):
            path = path.with_suffix(".ipynb" if is_lesson((script.parent / path).resolve()) else ".html")
        return f"]({path}{link[2] or ''})"

    for cell in notebook.cells:
        answer = tagged(cell, "answer")
        cell.metadata.jupyter = {"source_hidden": answer or tagged(cell, "plot"), "outputs_hidden": answer}
        if cell.cell_type == "markdown":
            cell.source = RELATIVE_LINK.sub(in_the_site, cell.source)


def is_lesson(path: Path) -> bool:
    return path.match("tutorials/*/[0-9]*.py")


def add_page(original: Path, text: str, source: Path) -> None:
    """In the site, a link to a lesson leads to its page, and a link to other Python leads to a listing of it."""
    page = source / original.relative_to(ROOT).with_suffix(".md")
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(LINK_TO_CODE.sub(r"](\1.md)", text) + "\n", encoding="utf-8")
    for link in LINK_TO_CODE.findall(text):
        code = (original.parent / f"{link}.py").resolve()
        if not is_lesson(code):
            listing = fenced('python linenums="1"', code.read_text(encoding="utf-8"))
            add_page(code, f"{UNSEARCHED}# `{code.relative_to(ROOT).as_posix()}`\n\n{listing}", source)


def build_site(folder: Path, patterns: Sequence[str] = ()) -> Path:
    """With `patterns`, only those lessons are built, so links to the others are not checked."""
    source, site = folder / "site-source", folder / "site"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(ROOT / "docs" / "images", source / "docs" / "images")
    shutil.copytree(ROOT / "docs" / "site", source, dirs_exist_ok=True)
    for page in [*(ROOT / "tutorials").glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        add_page(page, page.read_text(encoding="utf-8"), source)

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    title, _, rest = readme.partition("\n")
    add_page(ROOT / "README.md", f"{title}\n\n{WELCOME}{rest}", source)

    manual = re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", readme, re.MULTILINE)
    nav = [{"Home": "README.md"}, {"The course": "tutorials/README.md"}, {"Glossary": "tutorials/glossary.md"}]
    for part in PARTS:
        lessons = sorted((ROOT / "tutorials" / part).glob("[0-9]*.py"))
        lessons = [script for script in lessons if any(map(script.match, patterns or ["*"]))]
        for script in lessons:
            add_lesson(script, source)
        if lessons:
            nav.append({part.title(): [f"tutorials/{part}/{script.stem}.md" for script in lessons]})
    nav.append({"Manual": manual})

    lenient = {"validation": {"not_found": "ignore"}, "strict": False} if patterns else {}
    build(load_config(str(ROOT / "docs" / "mkdocs.yml"), nav=nav, docs_dir=str(source), site_dir=str(site), **lenient))
    return site


if __name__ == "__main__":
    site = build_site(ROOT / "build", sys.argv[1:])
    print(f"Open {site / 'index.html'}. The notebooks are under {site / 'tutorials'}.")
