import re

import pytest

from tests.support.model_server import prompt_of
from tests.support.toy_judge import ToyJudge, rewrite
from tests.support.toy_model import APP, ToyModelJudge
from tests.support.toy_runs import toy

__all__ = ["toy"]


class Model:
    """`accelerate` on the toy model."""

    def __init__(self, toy, app, work):
        self.toy, self.app, self.work, self.out = toy, app, work, toy.out

    def serve(self, **effects):
        """Each region's reply is 4x alone, and has this effect on the step. Any other is wrong."""

        def reply(request):
            effect = effects.get(self.region_of(prompt_of(request)))
            if effect is None or isinstance(effect, str | float | int):
                return rewrite(4, f"step: {effect}") if effect else rewrite("wrong")
            return effect()

        return self.toy.serve(reply)

    @staticmethod
    def region_of(prompt):
        return re.search(r"# region (\w+)", prompt)[1]

    @property
    def asked(self):
        return sorted(map(self.region_of, self.toy.prompts))

    def start(self, *flags):
        place = ["--out", self.out, "--sandbox", "process", "--no-tune", "--rounds", 1]
        return self.toy.flopsmith("accelerate", self.app, *place, "--json", *flags)

    def resume(self, *flags):
        return self.toy.flopsmith("accelerate", "--resume", self.out, "--json", *flags)

    @staticmethod
    def kept(result):
        return {region["id"]: region["kept"] for region in result["regions"]}


@pytest.fixture
def model(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("flopsmith.graph.model.context.ModelJudge", ToyModelJudge)
    monkeypatch.setattr(ToyModelJudge, "work", work := [], raising=False)
    monkeypatch.setattr(ToyJudge, "has_gpu", True)
    (app := tmp_path / "app.py").write_text(APP)
    return Model(toy, app, work)
