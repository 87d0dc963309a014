"""Finding a step's regions, their floors, and their shares of the kernels' time."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._C._autograd import DeviceType
from torch.utils.checkpoint import checkpoint

from flopsmith.protocol.model import KernelTime, Origin, Rates, Setting
from flopsmith.worker.model import attribution, markers, settings
from flopsmith.worker.model.app import App
from flopsmith.worker.model.census import take_census
from flopsmith.worker.model.hollow import Hollow, resident_bytes
from flopsmith.worker.model.regions import Regions

RATES = Rates(1e9, {}, 1e10, efficiency=1, launch_us=0.001, host_launch_us=0)
ROWS, WIDTH = 8, 16


def gate(x):
    return x * x.sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 64, bias=False), nn.Linear(64, WIDTH, bias=False)

    def forward(self, x):
        return self.down(gate(self.up(x)))


class Net(nn.Module):
    def __init__(self, layers=3, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(Block() for _ in range(layers)), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x


def forward(model, x):
    return model(x)


def train(model, x):
    model.zero_grad()
    model(x).backward(x.detach())


def regions_of(
    model, step, *inputs, spend=lambda census: attribution.estimated_eager(census, RATES)
):
    census = take_census(App((model, *(inputs or [torch.randn(ROWS, WIDTH)])), step))
    regions, _, _ = Regions(census).ranked(spend(census), RATES, is_measured=True)
    return {region.id: region for region in regions}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_repeated_blocks_are_one_region_and_the_stack_is_none(mode):
    found = regions_of(Net(), mode()(forward))
    assert {id: region.calls for id, region in found.items()} == dict.fromkeys(
        ["Block", "Linear", "Linear-2", "gate"], 3
    )
    block = found["Block"]
    assert (block.where, found["gate"].inside) == ("blocks.*", {"Block": 3})
    assert block.matrix_flops == 3 * 2 * (2 * ROWS * WIDTH * 64)
    assert block.bytes == 3 * 4 * (2 * WIDTH * 64 + 2 * ROWS * WIDTH)
    assert block.floor_us == pytest.approx(block.bytes / 1e3)
    parts = sum(region.time_us for region in found.values() if region.inside)
    assert block.time_us == pytest.approx(parts)


def test_the_backward_pass_counts_for_its_forward_call():
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    product = 2 * ROWS * WIDTH * 64
    plain = regions_of(Net(), train, x)
    assert [plain[id].matrix_flops for id in ("Linear", "Linear-2", "gate")] == [
        9 * product
    ] * 2 + [0]
    assert plain["gate"].mode == "training"
    again = Net(call=lambda block, x: checkpoint(block, x, use_reentrant=True))
    recomputed = regions_of(again, train, x)
    assert [recomputed[id].matrix_flops for id in ("Linear", "Linear-2")] == [12 * product] * 2
    assert recomputed["Block"].calls == 3


def test_only_the_rows_and_experts_that_are_chosen_count():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.randn(32, WIDTH, WIDTH))

        def forward(self, x, chosen):
            return self.weights[chosen] @ x

    chosen = torch.tensor([5, 9, 5])
    found = regions_of(Experts(), lambda model, *given: model(*given), torch.randn(WIDTH), chosen)
    assert found["Experts"].bytes == 4 * (2 * WIDTH * WIDTH + WIDTH + 3 * WIDTH) + 3 * 8


def test_a_growing_sequence_is_one_region_and_a_prompt_is_another():
    def at(*lengths):
        step = torch.no_grad()(lambda model, x: [model(x[:length]) for length in lengths])
        found = regions_of(Net(), step).values()
        return sorted(region.calls for region in found if region.name == "Block")

    assert (at(8, 1, 1, 1), at(4, 5, 6, 7, 8)) == ([3, 9], [15])


def test_lazy_weights_and_results_in_objects_are_followed():
    model, hollow = nn.LazyLinear(4), Hollow(is_needed=True)
    app = App((model, torch.ones(3)), lambda model, x: SimpleNamespace(y=model(x)))
    with hollow.within(1):
        app.step()
    assert take_census(app).returns_tensors
    assert not take_census(App(app.built, lambda model, x: str(model(x)))).returns_tensors


def test_a_model_too_large_for_the_cpu_takes_no_memory():
    hollow, before = Hollow(is_needed=True), resident_bytes()
    with hollow.within(0.01):
        model = nn.Linear(2**15, 2**15).half()
        found = regions_of(model, train, torch.randn(2**15, 2**15).half())
        assert torch.arange(2**15).flip(0)[0] == 2**15 - 1
    assert found["Linear"].matrix_flops == 2 * 2 * 2**45
    assert resident_bytes() - before < 2**29


def test_a_kernel_belongs_to_the_marker_before_its_launch():
    def event(name, start, id=0, linked=0, device=DeviceType.CPU):
        facts = {"name": name, "start_ns": start, "correlation_id": id, "device_type": device}
        facts |= {"linked_correlation_id": linked, "duration_ns": 2000, "is_user_annotation": False}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in facts.items()})

    host = [
        event("marker:a", 10, 1),
        event("cudaLaunchKernel", 11, 3),
        event("marker:b", 20, 2),
        event("flopsmith::Block_step", 20, 5),
    ]
    host += [event("aten::mm", 21, 3), event("marker:", 30, 4)]
    kernels = [event("k", 90, 3, device=DeviceType.CUDA), event("k", 95, 7, 3, DeviceType.CUDA)]
    assert list(markers.launches_in(kernels + host)) == [("a", 2), ("b", 2)]


def test_a_product_that_inductor_has_fused_keeps_its_time():
    def spend(census):
        up, sigmoid, _, down = (
            Origin(operator.site.lines, operator.site.call.module) for operator in census.operators
        )
        kernels = [KernelTime([up, sigmoid, down], False, False, 10, 1)]
        kernels += [KernelTime([down], True, False, 7, 1)]
        eager = attribution.Spending([6, 1, 1, 50, 0], [])
        return attribution.measured_compiled(census, kernels, eager, RATES)

    found = regions_of(Block(), torch.no_grad()(forward), spend=spend)
    times = {id: (region.time_us, region.basis) for id, region in found.items()}
    assert times == {
        "Block": (17, "measured"),
        "Linear": (7.5, "share"),
        "gate": (2.5, "share"),
        "Linear-2": (7, "measured"),
    }


@pytest.mark.slow
def test_compiled_kernels_are_traced_to_their_modules_and_functions(monkeypatch, tmp_path):
    # Building Inductor's C++ would take a minute, and no value matters here.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    target = "torch._inductor.async_compile.AsyncCompile.cpp_pybinding"
    monkeypatch.setattr(target, lambda *_: lambda *_: None)
    app = App((Net(layers=2), torch.randn(ROWS, WIDTH, requires_grad=True)), train)
    step = settings.steps(Setting("compiled"), app)
    step()
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        step()
    names = [event.name() for event in profile.kineto_results.events()]
    texts = [name.removeprefix("marker:") for name in names if name.startswith("marker:[")]
    kernels = markers.kernel_times([markers.Launch(text, 1) for text in texts], steps=1)

    def spend(census):
        return attribution.measured_compiled(
            census, kernels, attribution.Spending.nothing(census), RATES
        )

    found = regions_of(*app.built[:1], train, app.built[1], spend=spend)
    times = {id: round(region.time_us, 6) for id, region in found.items()}
    assert times == {"Block": 16, "Linear": 6, "Linear-2": 6, "gate": 4}
    assert found["Block"].basis == "measured"
