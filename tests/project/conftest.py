from tests.support.toy_runs import toy

__all__ = ["toy"]
