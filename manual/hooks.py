"""What mkdocs calls while it builds the manual.

Three kinds of line in a page are links on GitHub, and are replaced on the site:

    Code: [`gae`](../../cleanrl/ppo.py)                            a function, a class or a `Class.method`
    Code: [`train, phase 3`](../../cleanrl/ppo.py)                 its lines from the comment `# 3.` to the next
    Curves: [`td3_continuous_action`](../results.md)               what has been measured of these scripts
    Curves: [`c51` beside `dqn`](../results.md)                    and of others, on the same tasks
    Flags: [`Args` of each script](../cleanrl)                     the flags of all scripts in that folder
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from curves import curves_section
from equations import with_mathml
from source import code_block, flag_tables

ROOT = Path(__file__).resolve().parents[1]
REQUEST = re.compile(r"^(Code|Curves|Flags): \[(`.+)\]\((.+)\)$", re.MULTILINE)
UPWARD_LINK = re.compile(r"(?P<image>!?)\[(?P<text>[^\[\]]*)\]\((?P<path>\.\./[^)#]*)[^)]*\)")


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    docs = Path(config.docs_dir).resolve()
    folder = (docs / page.file.src_uri).parent
    to_top = "../" * page.file.src_uri.count("/")

    def publish(uri: str, content: bytes) -> str:
        """Add a file to the site, and return the link to it from this page."""
        if not files.get_file_from_path(uri):
            files.append(File.generated(config, uri, content=content))
        return to_top + uri

    def answer(request: re.Match[str]) -> str:
        kind, text, link = request.groups()
        if kind == "Code":
            return code_block(folder / link, name=text.strip("`"))
        if kind == "Flags":
            return flag_tables(folder / link)
        own, _, others = [re.findall(r"`(\w+)`", part) for part in text.partition(" beside ")]
        for script in own + others:
            if not (ROOT / "cleanrl" / f"{script}.py").exists():
                raise PluginError(f"there is no script {script}.py to draw curves of")
        return curves_section(ROOT / config.extra["results"], own, others, publish)

    def keep_within_site(link: re.Match[str]) -> str:
        """A file outside docs/ is published as text, which a browser shows. A link to a folder becomes its words."""
        target = (folder / link["path"]).resolve()
        if target.is_relative_to(docs):
            return link[0]
        if not target.exists():
            raise PluginError(f"the link to {link['path']} leads nowhere")
        if target.is_dir():
            return link["text"]
        uri = f"repository/{target.relative_to(docs.parent).as_posix()}{'' if link['image'] else '.txt'}"
        return f"{link['image']}[{link['text']}]({publish(uri, target.read_bytes())})"

    # Links come second, since requests look like them.
    return UPWARD_LINK.sub(keep_within_site, REQUEST.sub(answer, markdown))


def on_page_content(html: str, **_context: object) -> str:
    return with_mathml(html)
