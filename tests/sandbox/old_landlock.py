"""Makes workers use an old version of Landlock, which a newer kernel then enforces as it was."""

from flopsmith.sandbox import environment
from flopsmith.worker.isolation import landlock

_LANDLOCK = "flopsmith/worker/isolation/landlock.py"
_KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def kernel(x):
    tl.store(x, 1.0)

triton.compile(triton.compiler.ASTSource(kernel, {"x": "*fp32"}), GPUTarget("hip", "gfx942", 64))
print("compiled")
"""
COMPILES_IN_A_SUBPROCESS = (
    f"import subprocess, sys\nPath('k.py').write_text({_KERNEL!r})\n"
    "subprocess.check_output([sys.executable, 'k.py'], text=True).strip()"
)
"""For a puppet's runner. Inductor's compile workers are such Pythons."""


def cap_landlock(monkeypatch, version):
    files = {
        name: content
        for name, content in environment.worker_files().items()
        if "__pycache__/landlock." not in name
    }
    files[_LANDLOCK] += f"\ndef abi(real=abi):\n    return min(real(), {version})\n".encode()
    monkeypatch.setattr(environment, "worker_files", lambda: files)
    monkeypatch.setattr(landlock, "abi", lambda real=landlock.abi: min(real(), version))
