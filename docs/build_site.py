"""Build the manual and the executed lessons into build/site, with a notebook of each lesson. `make docs` runs this."""

import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import jupytext
import nbformat
from mkdocs.commands.build import build
from mkdocs.config import load_config
from nbclient import NotebookClient
from nbconvert import MarkdownExporter
from traitlets.config import Config

ROOT = Path(__file__).resolve().parent.parent
SOURCE, SITE = ROOT / "build" / "site-source", ROOT / "build" / "site"


def execute(notebook: nbformat.NotebookNode) -> None:
    """Where it can, the kernel listens on private sockets and opens no port."""
    with TemporaryDirectory() as folder:
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        NotebookClient(notebook, timeout=300, config=Config(KernelManager=sockets)).execute(cwd=folder)


def add_lesson(script: Path) -> None:
    """Its page, its notebook and its solution."""
    print(f"running {script.name}", flush=True)
    folder, notebook = SOURCE / "tutorials", jupytext.read(script)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    execute(notebook)
    nbformat.write(notebook, folder / f"{script.stem}.ipynb")

    page, resources = MarkdownExporter().from_notebook_node(notebook, {"unique_key": script.stem})
    for name, picture in resources["outputs"].items():
        (folder / name).write_bytes(picture)
    links = f"[This lesson as a notebook]({script.stem}.ipynb) · [A solution](solutions/{script.stem}.md)"
    (folder / f"{script.stem}.md").write_text(f"{page}\n\n{links}\n", encoding="utf-8")

    solution = (script.parent / "solutions" / script.name).read_text(encoding="utf-8")
    page = f"# Solution {int(script.name[:2])}\n\n```python\n{solution}```\n"
    (folder / "solutions" / f"{script.stem}.md").write_text(page, encoding="utf-8")


def add_page(page: Path) -> None:
    """In the site, a link to a lesson's script leads to its page."""
    text = re.sub(r"(\]\((?:\S*/)?\d\d_\w+)\.py\)", r"\1.md)", page.read_text(encoding="utf-8"))
    (SOURCE / page.relative_to(ROOT)).write_text(text, encoding="utf-8")


def main() -> None:
    shutil.rmtree(SOURCE, ignore_errors=True)
    shutil.copytree(ROOT / "docs" / "images", SOURCE / "docs" / "images")
    shutil.copy(ROOT / "docs" / "site.css", SOURCE)
    (SOURCE / "tutorials" / "solutions").mkdir(parents=True)
    for page in [ROOT / "README.md", ROOT / "tutorials" / "README.md", *(ROOT / "docs").glob("*.md")]:
        add_page(page)
    lessons = sorted((ROOT / "tutorials").glob("[0-9]*.py"))
    for script in lessons:
        add_lesson(script)

    manual = re.findall(
        r"^\| \[.*?\]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    course = ["tutorials/README.md", *(f"tutorials/{script.stem}.md" for script in lessons)]
    nav = [{"Home": "README.md"}, {"Manual": manual}, {"Course": course}]
    build(load_config(str(ROOT / "docs" / "mkdocs.yml"), nav=nav, docs_dir=str(SOURCE), site_dir=str(SITE)))
    print(f"Open {SITE / 'index.html'}. The notebooks are in {SITE / 'tutorials'}.")


if __name__ == "__main__":
    main()
