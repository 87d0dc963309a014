"""Makes .venv for `make run` and `make test`: python3 scripts/make_venv.py [EXTRA ...]

A GPU build of torch in the Python that runs this is used where it lies, and never changed.
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
TORCH = "torch==2.13.0"

_FIND_GPU_TORCH = """
import site, torch
if torch.version.cuda or torch.version.hip:
    import os
    beside_torch = os.path.dirname(torch.__path__[0])
    print(*dict.fromkeys([beside_torch, *site.getsitepackages()]), sep="\\n")
"""


def output_of(python: Path | str, code: str) -> list[str]:
    done = subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)
    return done.stdout.splitlines() if done.returncode == 0 else []


def install(*arguments: str) -> None:
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", *arguments]
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit("pip failed, as it says above. Mend that, and run make again.")


def borrow(folders: list[str]) -> None:
    (packages,) = output_of(PYTHON, "import sysconfig; print(sysconfig.get_path('purelib'))")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in folders if path != packages]
    link = Path(packages, "gpu_torch.pth")
    if lines:
        link.write_text("".join(lines))
    if output_of(PYTHON, _FIND_GPU_TORCH)[:1] != folders[:1]:
        link.unlink(missing_ok=True)
        sys.exit(
            f".venv was made for another Python or torch, and cannot use the one in {folders[0]}. "
            "Remove .venv, and run make again."
        )


def main(extras: list[str]) -> None:
    if not (PYTHON.exists() and output_of(PYTHON, "import pip; print(pip)")):
        venv.create(VENV, with_pip=True, symlinks=True)
    if folders := output_of(sys.executable, _FIND_GPU_TORCH):
        borrow(folders)
        print(f"Using the GPU build of torch in {folders[0]}.", flush=True)
    elif not output_of(PYTHON, _FIND_GPU_TORCH):
        print(f"Installing {TORCH} and Triton into .venv.", flush=True)
        # By itself and first, so that it is torch that chooses the version of Triton.
        install(TORCH)
        if not output_of(PYTHON, _FIND_GPU_TORCH):
            extras = [*extras, "cpu"]
    install("--editable", f".[{','.join(extras)}]" if extras else ".")


if __name__ == "__main__":
    main(sys.argv[1:])
