"""What MkDocs does to each page's HTML: it typesets the formulas, and frames the pictures."""

import html
import re

from latex2mathml.converter import convert

FORMULA = re.compile(r'(?<=class="arithmatex">)\\([(\[])(.*?)\\[)\]](?=</)', re.DOTALL)
PICTURE = re.compile(r'<img [^>]*src="([^"]+)"[^>]*>')


def on_page_content(content: str, **_: object) -> str:
    """Browsers draw MathML by themselves, so a formula needs no script and no network."""

    def as_mathml(formula: re.Match[str]) -> str:
        return convert(html.unescape(formula[2]), display="block" if formula[1] == "[" else "inline")

    return PICTURE.sub(r'<a class="picture" href="\1">\g<0></a>', FORMULA.sub(as_mathml, content))
