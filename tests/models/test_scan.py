"""`flopsmith scan` on scripts as users write them, in the real sandbox."""

import json

import pytest
import torch

import flopsmith
from flopsmith.cli.app import main

LAYERS = """
import torch
from torch import nn

def rms(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(32))
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(rms(x, self.scale)).relu())
"""
APP = """
from pathlib import Path
import torch
from layers import Block

def build():
    model = torch.nn.Sequential(Block(), Block(), Block()).to("cuda")
    x = torch.load(Path(__file__).parent / "data" / "x.pt", map_location="cuda")
    print("built")
    return model, torch.optim.AdamW(model.parameters()), x

def step(model, optimizer, x):
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = torch.nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
    return loss

if __name__ == "__main__":
    raise SystemExit("not to be run")
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "data").mkdir()
    torch.save(torch.randn(4, 24, 32), tmp_path / "data/x.pt")
    (tmp_path / "layers.py").write_text(LAYERS)
    (tmp_path / "app.py").write_text(APP)
    return tmp_path / "app.py"


@pytest.mark.slow
def test_a_training_script_is_scanned(app, tmp_path, capsys):
    out = tmp_path / "scan"
    with pytest.raises(SystemExit, match="0"):
        main(["scan", str(app), "--out", str(out), "--json"])
    scan = json.loads(capsys.readouterr().out)
    assert scan == json.loads((out / "scan.json").read_text())
    regions = {region["name"]: region for region in scan["regions"]}
    assert [regions[name]["calls"] for name in ("Block", "rms", "mse_loss", "Adam.step")] == [
        3,
        3,
        1,
        1,
    ]
    assert (scan["basis"], scan["regions"][0]["name"]) == ("estimated", "Block")
    headrooms = [region["time_us"] - region["floor_us"] for region in scan["regions"]]
    assert headrooms == sorted(headrooms, reverse=True)
    outermost = sum(region["time_us"] for region in scan["regions"] if not region["inside"])
    assert outermost + scan["outside_us"] == pytest.approx(scan["time_us"])
    assert "def reference(" in (out / regions["Block"]["task"] / "task.py").read_text()
    assert (regions["mse_loss"]["task"], regions["Block"]["no_task"]) == (None, None)
    with pytest.raises(flopsmith.UsageError, match="is not empty"):
        flopsmith.scan(app, out)


@pytest.mark.slow
def test_a_fault_of_the_app_is_named_with_its_line(app, tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS.replace("Linear(64, 32)", "Linear(65, 32)"))
    with pytest.raises(flopsmith.UsageError, match=r"step\(\) failed: .*\(layers.py, line 15\)"):
        flopsmith.scan(app, tmp_path / "scan")
    assert not (tmp_path / "scan").exists()
