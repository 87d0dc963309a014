"""What a scan says in the terminal."""

import io
import shlex
from dataclasses import replace

import pytest
from rich.console import Console

from flopsmith.protocol.model import Setting, SettingTime
from flopsmith.report.scan import ScanSummary, show_scan
from tests.support.toy_model import region

DEVICE = {"name": "MI300X", "target": "gfx942", "present": False, "torch": "2", "triton": "3"}


@pytest.mark.parametrize(
    ("task", "commands"),
    [("tasks/Block", [["flopsmith", "accelerate", "my app.py", "--target", "gfx942"]]), (None, [])],
)
def test_the_next_step_is_the_command_that_can_ship_a_winner(task, commands):
    scan = ScanSummary(
        app="my_app",
        device=DEVICE,
        basis="estimated",
        best=Setting(),
        time_us=1000,
        floor_us=300,
        outside_us=0,
        settings=[SettingTime(Setting(), 1000)],
        regions=[replace(region("Block", 800, 200), task=task)],
        folder="runs/scan",
    )
    show_scan(scan, "my app.py", Console(file=(output := io.StringIO())))
    lines = output.getvalue().splitlines()
    assert [shlex.split(line)[1:] for line in lines if line.startswith("Next:")] == commands
