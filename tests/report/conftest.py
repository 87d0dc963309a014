import pytest

from tests.report.browser import Browser, find_browser
from tests.support.toy_runs import toy

__all__ = ["toy"]


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    program = find_browser()
    if program is None:
        pytest.skip("needs Chromium, which .ci/browser installs")
    browser = Browser(program, tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()
