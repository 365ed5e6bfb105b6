"""Typesets equations as MathML, which browsers draw with no script and no font from the network."""

import html
import re

from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError

# This is how pymdownx.arithmatex leaves them: $...$ as a span, and $$...$$ as a div.
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def typeset(equation: re.Match[str]) -> str:
    tag, latex = equation[1], html.unescape(equation[2]).strip()
    # The prime is a raised glyph already. As a superscript, it would shrink to a speck.
    unraised = latex.replace("'", r"{\prime}")
    try:
        mathml = convert(unraised, display="block" if tag == "div" else "inline")
    except Exception as error:  # its errors share no base class
        raise PluginError(f"cannot typeset {latex} ({error!r})") from None
    if unknown := re.search(r"\\\w*", mathml):  # it passes on what it does not know
        raise PluginError(f"cannot typeset {unknown[0]} in {latex}")
    # It leaves the names of functions unspaced, so that "A log x" would read "Alogx".
    mathml = re.sub(r"<m[io]>(log|exp|tanh|min|max)</m[io]>", r'<mo lspace="0.17em" rspace="0.12em">\1</mo>', mathml)
    mathml = mathml.replace("<mi>&#x0007E;</mi>", "<mo>&sim;</mo>")  # and takes "is drawn from" for a letter
    return f'<{tag} class="equation">{mathml}</{tag}>'


def with_mathml(page: str) -> str:
    return EQUATION.sub(typeset, page)
