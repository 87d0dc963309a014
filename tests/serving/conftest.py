from tests.formats.conftest import _end_the_workers  # noqa: F401
from tests.judge.conftest import judges_pool  # noqa: F401
