"""`flopsmith mcp`, through the real client."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver.exceptions import ToolError

import flopsmith as package
from flopsmith.cli.mcp_kernel_tools import KernelTools
from flopsmith.cli.mcp_model_tools import ModelTools
from flopsmith.cli.mcp_queue import CallQueue
from flopsmith.protocol.sandbox import Isolation
from flopsmith.store.settings import Settings
from tests.embedding.stand_ins import START, TASK
from tests.support.machine import CASES, ROOT, flopsmith, sandbox_kind
from tests.support.toy_judge import ToyJudges

SMALL_BLOCKS = START.replace("1024", "64")


@asynccontextmanager
async def connected(cwd):
    flags = ["--target", "gfx942", "--sandbox", sandbox_kind()]
    server = StdioServerParameters(
        command=sys.executable,
        args=["-m", "flopsmith", "mcp", *flags],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        cwd=cwd,
    )
    async with Client(server) as client:
        yield client


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_an_agent_checks_profiles_and_tunes(tmp_path, caplog):
    shutil.copytree(CASES / "relu", tmp_path / "relu")
    (tmp_path / "mine.py").write_text(SMALL_BLOCKS)
    before, news = contents(tmp_path), []

    async def note(progress, total, message):
        news.append(message)

    async def session():
        async with connected(tmp_path) as client:

            async def ask(tool, **arguments):
                arguments = {"task": "relu", **arguments}
                answer = await client.call_tool(tool, arguments, progress_callback=note)
                assert not answer.is_error, answer.content
                return answer.structured_content

            noisy = await ask("check", kernel="relu/accept/noisy_stdout.py")
            assert (noisy["correct"], noisy["device"]["target"]) == (True, "gfx942")
            broken = await ask("check", source="def run(x:\n")
            assert (broken["correct"], broken["failure"]["kind"]) == (False, "syntax")
            assert (await ask("profile", source="def run(x:\n"))["failure"]["kind"] == "syntax"
            assert not (await ask("tune", source="def run(x:\n"))["changed"]
            profiled = await ask("profile")
            assert profiled["profile"]["kernels"][0]["name"] == "relu_kernel"
            assert "relu_kernel" in profiled["report"]

            withdrawn = asyncio.create_task(ask("tune", search="thorough"))
            while not withdrawn.done() and not any("searching" in text for text in news):
                await asyncio.sleep(0.05)
            assert len((await client.list_tools()).tools) == 6
            assert withdrawn.cancel()  # So the server has answered in the middle of a search.

            tuned = await ask("tune", kernel="mine.py")
            assert tuned["changed"]
            assert "BLOCK=64)" not in tuned["source"]
            assert tuned["verdict"]["speed"]["over_best"]["speedup"] > 1
            assert len(tuned["trials"]) > 1
            assert news.count("opening relu") == 1
            assert contents(tmp_path) == before

            task = tmp_path / "relu" / "task.py"
            task.write_text(task.read_text().replace("torch.relu(x)", "x + 1"))
            assert (await ask("check"))["failure"]["kind"] == "mismatch"
            refused = await client.call_tool("check", {"task": "relu", "kernel": "mine.py"})
            assert refused.is_error
            assert "starting kernel" in refused.content[0].text

    asyncio.run(session())
    assert not caplog.records  # The client logs each line of stdout that is not protocol.


@pytest.mark.slow
def test_mistakes_are_tool_errors_and_the_server_lives_on(tmp_path):
    mistakes = {
        "Unknown task": {"task": "nope"},
        "cannot be read": TASK | {"kernel": "missing.py"},
        "not both": TASK | {"kernel": "a.py", "source": START},
        "as `source`": TASK | {"kernel": START},
        ".py file": TASK | {"kernel": "notes.txt"},
        "Field required": {},
        "no argument 'shapes'. It takes: task, kernel": TASK | {"shapes": "n=4"},
        "--shape is 'n'": TASK | {"shape": "n"},
    }

    async def session():
        async with connected(tmp_path) as client:
            for cause, arguments in mistakes.items():
                answer = await client.call_tool("check", arguments)
                assert answer.is_error
                assert cause in answer.content[0].text
            return (await client.list_tools()).tools

    tools = asyncio.run(session())
    arguments = {tool.name: list(tool.input_schema["properties"]) for tool in tools}
    kernel = ["task", "kernel", "source"]
    timing = ["example", "shape", "mode", "max_memory", "objective"]
    plain, tuning = [*kernel, *timing], [*kernel, "search", *timing]
    export = ["run", "out", *plain]
    assert arguments.pop("scan") == ["app", "out", "region", "setting", "setting_seconds"]
    assert not {"model", "base_url", "sandbox", "python"} & set(arguments.pop("accelerate"))
    assert arguments == {"check": plain, "profile": plain, "tune": tuning, "export": export}
    assert all("device" in tool.output_schema["properties"] for tool in tools[:3])
    assert all(tool.input_schema["additionalProperties"] is False for tool in tools)
    assert [tool.annotations.read_only_hint for tool in tools] == [True] * 3 + [False] * 3


@pytest.mark.slow
def test_an_agent_times_its_own_shapes_and_exports_only_a_winner(tmp_path):
    shutil.copytree(CASES / "relu", tmp_path / "relu")
    (tmp_path / "relu" / "kernel.py").write_text(SMALL_BLOCKS)

    async def session():
        async with connected(tmp_path) as client:

            async def ask(tool, **arguments):
                answer = await client.call_tool(tool, arguments)
                return answer.content[0].text if answer.is_error else answer.structured_content

            small = await ask("check", task="relu", shape={"rows": 1024})
            large = await ask("check", task="relu", shape="rows=16384")
            assert large["speed"]["time_us"] > 4 * small["speed"]["time_us"]
            trained = await ask("check", task="relu", mode="training")
            assert trained["failure"]["code"] == "no_gradient"
            wrong = START.replace("0.0", "0.5")
            assert "Failed (mismatch)" in await ask("export", task="relu", source=wrong)
            assert "`run` alone" in await ask("export", task="relu", run="runs")
            return await ask("export", task="relu", source=START)

    export = asyncio.run(session())
    assert export["improved"]
    patch = Path(export["folder"], export["patch"])
    assert "BLOCK=1024" in patch.read_text()
    assert (tmp_path / "relu" / "kernel.py").read_text() == SMALL_BLOCKS
    again = package.export(patch.parent.parent, tmp_path / "again", sandbox=sandbox_kind())
    assert Path(again["folder"], again["patch"]).read_text() == patch.read_text()


def test_nothing_runs_where_model_code_is_not_admitted(judges, monkeypatch):
    nothing = Isolation("local", "no isolation", admits_model_code=False)
    monkeypatch.setattr(ToyJudges, "isolation", lambda *_: nothing)
    tools = KernelTools(Settings(), judges.new(), CallQueue())
    with pytest.raises(ToolError, match="--sandbox docker"):
        asyncio.run(tools.check(AsyncMock(), **TASK, source=START))
    tools = ModelTools(Settings(), judges.new(), CallQueue(), lambda: None)
    with pytest.raises(ToolError, match="--sandbox docker"):
        asyncio.run(tools.scan(AsyncMock(), "bert_infer"))
    assert judges.all == []


def test_a_new_task_closes_the_last_judge_and_the_same_task_keeps_it(judges):
    tools = KernelTools(Settings(), judges.new(), CallQueue())
    for task in (TASK["task"], TASK["task"], "softmax"):
        assert asyncio.run(tools.check(AsyncMock(), task)).correct
    assert [(judge.task.name, judge.is_closed) for judge in judges.all] == [
        ("relu", True),
        ("softmax", False),
    ]


@pytest.mark.slow
def test_a_bad_flag_is_refused_before_serving():
    done = flopsmith("mcp", "--sandbox", "none")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--sandbox" in done.stderr


@pytest.mark.slow
def test_without_the_extra_the_message_names_it():
    hidden = "import sys; sys.modules['mcp'] = None; from flopsmith.cli.app import main; main()"
    command = [sys.executable, "-c", hidden, "mcp"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (4, "")
    assert "flopsmith[mcp]" in done.stderr
