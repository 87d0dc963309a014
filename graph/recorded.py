"""A model whose replies are stored, charged to the budget, and never asked for twice."""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from flopsmith.agents.access.faults import CallFailed
from flopsmith.agents.access.reply import Reply
from flopsmith.agents.models import Model
from flopsmith.graph.context import Run
from flopsmith.graph.stand_ins import ManualModel, SilentModel
from flopsmith.store.replies import Assignment, Recording, Role, recording_name
from flopsmith.store.settings import MANUAL


class RecordedModel:
    """Gives the stored replies first, and only then asks `model`."""

    def __init__(self, model: Model, run: Run, attempt: int, role: Role) -> None:
        self.name, self.takes_tools = model.name, model.takes_tools
        self._model, self._run, self._role = model, run, role
        self._file = recording_name(attempt, role)
        self._recording = run.folder.load(self._file, Recording) or Recording()
        self._asked = 0

    def assign(self, assignment: Assignment) -> None:
        self._recording.assignment = assignment
        self._run.folder.store(self._file, self._recording)

    def ask(self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool] = ()) -> Reply:
        number, self._asked = self._asked, self._asked + 1
        if number < len(self._recording.replies):
            return Reply(self._recording.replies[number].message)
        budget = self._run.budget
        if spent := budget.out_of_credit() or budget.out_of_time():
            if self._role == "evaluator":
                raise CallFailed(f"The evaluator was not asked: {spent}.")
            if number:  # An attempt's first call was within the budget when its round began.
                self._run.events.send("notice", text=f"A draft is judged as it stands: {spent}.")
                return SilentModel().ask(messages)
        reply = self._model.ask(messages, tools)
        if not isinstance(self._model, SilentModel):
            self._recording.add(self.name, reply)
            self._run.folder.store(self._file, self._recording)
            budget.charge((self.name, reply))
        return reply


def author_of(run: Run, assignment: Assignment) -> RecordedModel:
    """The model that writes an attempt, whether as the optimizer or as the translator."""
    stand_in = ManualModel(run.folder, assignment.id) if run.cast.name == MANUAL else SilentModel()
    model = RecordedModel(run.cast.optimizer or stand_in, run, assignment.id, "author")
    model.assign(assignment)
    return model
