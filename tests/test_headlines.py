import headlines

from support import REGENERATE


def test_the_readmes_figures_are_those_of_the_performance_page():
    for path, text in headlines.files().items():
        assert path.read_text(encoding="utf-8") == text, REGENERATE
