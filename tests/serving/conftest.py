from tests.judge.conftest import judges_pool  # noqa: F401
