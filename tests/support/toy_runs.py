"""The real command line and graph in this process, with the toy judge and a scripted server."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from flopsmith.cli.app import main
from tests.support.model_server import ModelServer, prompt_of
from tests.support.toy_judge import ToyJudge, ToyJudges, write_task


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def result(self):
        assert self.status == 0, self.stderr
        return self.json

    def column(self, field):
        return [attempt[field] for attempt in self.result["attempts"]]


class Toy:
    def __init__(self, tmp_path, capsys, servers):
        self.task, self.out = write_task(tmp_path / "toy"), tmp_path / "out"
        self.work = []
        """What the judge was asked to do, and to which source."""
        self.judge, self.judges = ToyJudge, []
        """The kind of judge that commands get, and all that they have opened."""
        self._capsys, self._servers = capsys, servers

    def flopsmith(self, *arguments, judges=None) -> Ended:
        judges = judges or ToyJudges(self.judge, self.judges.append)
        with pytest.raises(SystemExit) as exit_:
            main([*map(str, arguments)], judges)
        return Ended(exit_.value.code, *self._capsys.readouterr())

    def serve(self, replies) -> list[str]:
        """The flags that name the server. Later flags win, so a test can override any."""
        self.server = self._servers.enter_context(ModelServer(replies))
        return ["--model", "scripted", "--base-url", self.server.url, "--evaluator", "builtin"]

    def start(self, *flags) -> Ended:
        place = ["--task", self.task, "--out", self.out, "--sandbox", "process"]
        return self.flopsmith("run", *place, "--no-tune", "--json", *flags)

    def run(self, replies, *flags) -> Ended:
        """A round for each reply, if they are a list."""
        rounds = [] if callable(replies) else ["--rounds", len(replies)]
        return self.start(*self.serve(replies), *rounds, *flags)

    def resume(self, *flags) -> Ended:
        return self.flopsmith("run", "--resume", self.out, "--json", *flags)

    @property
    def prompts(self):
        return [prompt_of(request) for request in self.server.requests]

    def read(self, name):
        return (self.out / name).read_text()

    def events(self, kind):
        log = map(json.loads, self.read("log.jsonl").splitlines())
        return [event for event in log if event["event"] == kind]


def is_for_evaluator(request) -> bool:
    return "apply_diff" not in json.dumps(request.get("tools"))


@pytest.fixture
def toy(tmp_path, capsys, monkeypatch, no_waits):
    with ExitStack() as servers:
        runs = Toy(tmp_path, capsys, servers)
        monkeypatch.setattr(ToyJudge, "note", lambda _, *work: runs.work.append(work))
        monkeypatch.chdir(tmp_path)
        yield runs
