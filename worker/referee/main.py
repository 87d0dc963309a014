"""A referee: takes the orchestrator's requests, and says whose fault it is when one fails."""

import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, assert_never

import torch
import triton

from flopsmith.protocol import referee as requests
from flopsmith.protocol.channel import Answer, Channel, Fault, Reply
from flopsmith.protocol.codec import decode
from flopsmith.protocol.errors import (
    Disturbed,
    EnvironmentFault,
    FlopsmithError,
    InternalError,
    UsageError,
    is_out_of_memory,
)
from flopsmith.protocol.export import ExportJob
from flopsmith.protocol.failures import Failure, Refused
from flopsmith.protocol.machine import Card, Device, Machine
from flopsmith.protocol.model import AppRequest
from flopsmith.protocol.runner import DeviceName
from flopsmith.worker.capture.registry import IMPORTERS
from flopsmith.worker.isolation.spawner import Spawner
from flopsmith.worker.model import requests as apps
from flopsmith.worker.model.host import AppHost
from flopsmith.worker.modules import line_in
from flopsmith.worker.no_gpu import has_gpu, pretend_gpu
from flopsmith.worker.referee.lease import GpuLease
from flopsmith.worker.referee.oracle import OriginalFailed
from flopsmith.worker.referee.runners import Runner, RunnerSetup, parallelism
from flopsmith.worker.referee.session import TASK_FOLDER, Session
from flopsmith.worker.runner import main as runner
from flopsmith.worker.task_folder import broken


class Referee:
    """Make one before the process touches a GPU or sees a task: runners are forked from it."""

    def __init__(self, channel: Channel) -> None:
        self._spawner = Spawner(runner.serve)
        self._channel, self._lease = channel, GpuLease(channel)
        self._session: Session | None = None
        self._uses_gpu = False

    def serve(self) -> None:
        """Returns when it is asked to restart."""
        while True:
            request: requests.RefereeRequest = decode(
                requests.RefereeRequest, self._channel.receive()
            )
            self._channel.send(self._reply(request))
            if isinstance(request, requests.Restart):
                return

    def _reply(self, request: requests.RefereeRequest) -> Reply:
        try:
            with torch.no_grad():
                answer = self._answer(request)
            if self._uses_gpu:
                torch.cuda.empty_cache()  # Other jobs share the card's memory.
            return answer
        except Exception as error:
            return Fault.of(_whose_fault(error))
        finally:
            self._lease.freeze_runners()

    def _answer(self, request: requests.RefereeRequest) -> Answer | Failure:
        match request:
            case requests.DescribeMachine():
                return request.answer(_describe_machine())
            case requests.Restart():
                return request.answer(None)
            case requests.ImportTask():
                return request.answer(self._import(request))
            case requests.OpenTask():
                return request.answer(self._open(request))
            case ExportJob():
                return self._export(request)
            case AppRequest():
                self._join_gpu(request.setup.on_gpu)
                return apps.answer(request, AppHost(request.setup, self._spawner, self._lease))
        session = self._session
        assert session
        match request:
            case requests.Evaluate():
                return request.answer(session.evaluate(request))
            case requests.DryRunKernels():
                return request.answer(session.dry_run(request))
            case requests.TimeQuickly():
                return request.answer(session.time_quickly(request))
            case requests.ReadCounters():
                return request.answer(session.read_counters(request))
            case requests.CompilePeers():
                return request.answer(session.compile_peers(request))
            case requests.FindMissingCompiler():
                return request.answer(session.missing_compiler())
            case requests.MeasureCeilings():
                return request.answer(session.measure_ceilings())
        assert_never(request)

    def _import(self, request: requests.ImportTask) -> requests.ImportedTask:
        self._use_card(request.card, request.on_gpu)
        device: DeviceName = "cuda" if request.on_gpu else "cpu"
        setup = RunnerSetup(self._spawner, self._lease, device, request.card, tf32=False)
        with self._lease.held("shared"):
            return IMPORTERS[request.job.importer](setup, request)

    def _open(self, request: requests.OpenTask) -> requests.OpenedTask:
        self._use_card(request.card, request.on_gpu)
        self._session = Session(request, self._spawner, self._lease)
        opened = self._session.open()
        if not request.on_gpu:
            return opened
        free, total = torch.cuda.mem_get_info()
        return replace(opened, memory_share=1 - free / total)

    def _export(self, job: ExportJob[Any]) -> Answer | Failure:
        """Hands the job to a fresh runner, which sets its precision once it has read the task."""
        self._join_gpu(job.setup.on_gpu)
        device: DeviceName = "cuda" if job.setup.on_gpu else "cpu"
        setup = RunnerSetup(self._spawner, self._lease, device, job.setup.card, tf32=True)
        try:
            with (
                self._lease.held("shared"),
                Runner(setup, setup.new_folder(), job.setup.seconds) as fresh,
            ):
                return job.answer(fresh.ask(job))
        except Refused as refusal:
            return refusal.failure

    def _use_card(self, card: Card, on_gpu: bool) -> None:
        """A reference in plain PyTorch runs in this process, and may ask for the card."""
        if not on_gpu:
            pretend_gpu(card)
        self._join_gpu(on_gpu)

    def _join_gpu(self, on_gpu: bool) -> None:
        if on_gpu and not self._uses_gpu:
            # The UUID is the same in every process and container, however GPUs are numbered there.
            self._lease.use(str(torch.cuda.get_device_properties(0).uuid), torch.cuda.synchronize)
            self._uses_gpu = True


def _describe_machine() -> Machine:
    count = torch.cuda.device_count() if has_gpu() else 0
    gpus = [torch.cuda.get_device_properties(number) for number in range(count)]
    models = [(gpu.name, gpu.multi_processor_count) for gpu in gpus]
    device = None
    for gpu in gpus[:1]:
        device = Device(
            name=gpu.name,
            target=gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
            units=gpu.multi_processor_count,
            shared_bytes=getattr(gpu, "shared_memory_per_block_optin", 0)
            or gpu.shared_memory_per_block,
            cache_bytes=gpu.L2_cache_size,
            memory_bytes=gpu.total_memory,
        )
    same_model = [number for number, model in enumerate(models) if model == models[0]]
    return Machine(device, same_model, str(torch.__version__), triton.__version__, parallelism())


def _whose_fault(error: Exception) -> FlopsmithError | Disturbed:
    if isinstance(error, FlopsmithError | Disturbed):
        return error
    if is_out_of_memory(error):
        return Disturbed(str(error))
    if isinstance(error, OriginalFailed):
        return UsageError(f"The original fails on some of the task's inputs: {error}.")
    task = Path(TASK_FOLDER, "task.py").resolve()
    if line_in(task, error) and not isinstance(error, torch.AcceleratorError):
        return broken(task, "fails", error)
    if not isinstance(error, torch.AcceleratorError | OSError | MemoryError):
        return InternalError.of(error, "the referee")
    where = "".join(traceback.format_exception(error, limit=-3)[1:])
    return EnvironmentFault(
        f"The referee failed, outside any kernel. Run `flopsmith doctor` to check the GPU.\n{where}"
    )
