"""All that the acceleration of a model asks of the sandbox, beside its regions' runs."""

from collections.abc import Callable, Sequence

from flopsmith.export.model import ModelExport, export_model
from flopsmith.export.outcome import INTERPRETER, VerifiedMachine
from flopsmith.graph.judges import Judges
from flopsmith.graph.scanning import scan_app
from flopsmith.judge.model import AppJudge
from flopsmith.judge.step import StepJudge, StepVerdict
from flopsmith.protocol.model import AppSources, Setting
from flopsmith.protocol.step import RegionWinner, StepEstimate
from flopsmith.report.result import RunDevice
from flopsmith.report.scan import Scanned
from flopsmith.store.settings import Settings


class ModelJudge:
    """Scans an app and judges its step in one worker, so that PyTorch's own code compiles once."""

    def __init__(self, app: AppSources, settings: Settings, judges: Judges) -> None:
        self._app, self._settings = app, settings
        self._pool, self._is_on_ray = judges.pool(settings), settings.sandbox == "ray"
        self._take_turn()
        self._judge = AppJudge(app, self._pool, settings.target)
        self._steps: StepJudge | None = None
        self.device = RunDevice.of(self._judge)

    def scan(
        self,
        say: Callable[[str], None],
        best: Setting | None = None,
        module: str | None = None,
        wanted: Sequence[str] = (),
        time_us: float | None = None,
    ) -> Scanned:
        self._take_turn()
        return scan_app(
            self._judge,
            self._settings,
            say,
            best=best,
            time_us=time_us,
            module=module,
            wanted=wanted,
        )

    def export(self, setting: Setting, winners: list[RegionWinner]) -> ModelExport:
        """Raises `NoModule`."""
        found = self._judge.machine
        device = found.device.name if found.device and self.device.present else INTERPRETER
        machine = VerifiedMachine.of(device, found.torch, found.triton, by="run")
        return export_model(self._app, winners, machine, setting)

    def check(
        self, setting: Setting, module: str, best: str | None, estimate: StepEstimate
    ) -> StepVerdict:
        """`setting` is the same in every call."""
        self._take_turn()
        self._steps = self._steps or StepJudge(self._judge, setting, self._settings.setting_seconds)
        return self._steps.check(module, best, estimate)

    def close(self) -> None:
        self._judge.close()

    def give_way(self) -> None:
        """On Ray a worker holds its GPU, which the runs may need. A later request starts anew."""
        if self._is_on_ray:
            self.close()

    def _take_turn(self) -> None:
        if self._is_on_ray:
            self._pool.drop_idle()
