import re
from pathlib import Path

import pytest

from fwdfwd.methods import BUILT_IN

ROOT = Path(__file__).resolve().parents[1]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
EXAMPLES = {
    f"{page.stem}-{number}": example
    for page, text in sorted(PAGES.items())
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def test_the_docs_list_exactly_the_settings():
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    keys = {key for method in BUILT_IN.values() for key in method.settings_class.model_fields}
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == keys - {"auto"}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_python_examples_run(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
