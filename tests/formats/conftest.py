import pytest

from tests.formats.judges import pool


@pytest.fixture(scope="session", autouse=True)
def _end_the_workers():
    yield
    if pool.cache_info().currsize:
        pool().close()
