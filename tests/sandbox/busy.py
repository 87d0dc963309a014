"""An orchestrator to kill: `busy.py SANDBOX MARKER` prints a line once its worker is at work."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from flopsmith.sandbox.choose import choose_sandbox
from tests.sandbox.strings import Puppet, daemon

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts deaf to it.
    with ThreadPoolExecutor() as pool:  # The worker must outlive the thread that started it.
        puppet = pool.submit(Puppet, choose_sandbox(sys.argv[1])).result()
    puppet.spawn()(daemon(sys.argv[2]))
    print(puppet("os.getcwd()"), flush=True)
    puppet("import time\ntime.sleep(50)")
