from tests.formats.conftest import _end_the_workers  # noqa: F401
