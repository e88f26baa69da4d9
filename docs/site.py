"""MkDocs hooks that make the README the site's first page, and copy in the other files that pages link to."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
_OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)]+)\)")  # from a page at the top of docs/


def on_files(files, config):
    readme = (ROOT / "README.md").read_text()
    readme = re.sub(r"\]\((?!docs/|http|#)", "](../", readme).replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    pages = [readme, *(page.read_text() for page in ROOT.glob("docs/*.md"))]
    for name in {name for page in pages for name in _OUTSIDE_LINK.findall(page)}:
        files.append(File.generated(config, f"source/{name}.txt", abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, page, config, files):
    return markdown if "/" in page.file.src_uri else _OUTSIDE_LINK.sub(r"](source/\1.txt)", markdown)
