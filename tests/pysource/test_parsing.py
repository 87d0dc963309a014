import ast
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flopsmith.pysource.parsing import parse_python


@pytest.mark.slow
def test_threads_may_parse_while_the_collector_switches_between_them():
    source = "x = [(1, {2: f(3)})]\n" * 500

    def nested(depth):
        return nested(depth - 1) if depth else parse_python(source)

    def switch(*_):
        time.sleep(0.0001)

    gc.callbacks.append(switch)
    try:
        with ThreadPoolExecutor(4) as threads:
            trees = list(threads.map(nested, range(12)))
    finally:
        gc.callbacks.remove(switch)
    assert set(map(ast.dump, trees)) == {ast.dump(ast.parse(source))}
