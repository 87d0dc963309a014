from tests.formats.conftest import _end_the_workers as _end_the_workers
from tests.support.toy_runs import toy as toy
