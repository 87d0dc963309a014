import flopsmith
from tests.support.toy_judge import ToyJudge, kernel


def test_check_takes_a_file_or_its_source(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("flopsmith.graph.single.SandboxedJudge", ToyJudge)
    (tmp_path / "mine.py").write_text(kernel(2))
    for given in ("mine.py", kernel(2)):
        assert flopsmith.check(toy.task, given, sandbox="process")["speed"]["speedup"] == 2
