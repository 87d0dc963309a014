"""What the judge found when it opened a task: the machine, and the task as agents may see it."""

from pydantic import BaseModel

from flopsmith.judge.cards import Card, Ceilings
from flopsmith.judge.evidence import Survey


class Work(BaseModel):
    """What the task needs at its BENCH shapes, whatever the kernel."""

    input_bytes: int
    redundant_bytes: int = 0
    """Among them, half of each triangular or symmetric matrix."""
    output_bytes: int
    matrix_flops: int
    operators: list[str]
    """The PyTorch operators that the reference runs, views and allocations left out."""
    steps: list[tuple[int, int]] = []
    """For each of them, the bytes that it reads and writes, and its matrix FLOPs."""


class Setup(BaseModel):
    task: str
    task_source: str
    start_source: str
    bench: list[dict[str, object]]
    signature: str
    """Such as `run(float16[4096, 4096], float16[4096, 4096]) -> float16[4096, 4096]`."""
    tf32: bool = False
    """Whether fp32 products may use it."""
    functions: list[str] = []
    """Those that the task calls, if not `run`."""
    library_calls: bool = False
    """Whether PyTorch's operators may stay beside a candidate's kernels."""
    work: Work
    card: Card
    ceilings: Ceilings
    has_gpu: bool
    """Whether kernels run on the card. If not, every time is an estimate."""
    torch_version: str
    triton_version: str

    def starts_from_eager(self, start: Survey) -> bool:
        """Whether the start, of which this is the survey, leaves all its work to PyTorch."""
        return self.library_calls and not start.launches
