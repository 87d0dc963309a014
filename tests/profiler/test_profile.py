import io
from dataclasses import replace

import pytest
from rich.console import Console

from flopsmith.judge.verdict import Speed
from flopsmith.profiler.profile import Profile, build_profile
from flopsmith.profiler.wording import profile_text
from flopsmith.protocol.launches import CounterReport, Counters
from flopsmith.protocol.measurements import TracedKernel
from flopsmith.report.terminal import show_profile
from tests.support.dry_runs import dry_run_of, setup_of, tensor

X, Y = tensor(8192, 8192), tensor(8192, 8192)


def profile_of(name, *inputs, speed=None, counters=None):
    found = dry_run_of(name, *inputs, target="sm_90")
    return build_profile(setup_of(found, "sm_90"), found, speed, counters)


def measured(*kernels, torch_us=1000, **more):
    trace = [TracedKernel(name=name, time_us=time) for name, time in kernels]
    time = sum(kernel.time_us for kernel in trace)
    return Speed(
        speedup=1,
        basis="measured",
        time_us=time,
        start_us=time,
        torch_us=torch_us,
        kernels=trace,
        **more,
    )


def test_an_estimate_says_so_and_covers_the_four_pillars():
    profile = profile_of("reductions.looped_norm", X)
    lines = profile_text(profile).splitlines()
    assert "(estimated)" in lines[0]
    headings = [line.split(":")[0] for line in lines[1:6]]
    assert headings == ["Memory", "Compute", "Occupancy", "Launches", "Diagnosis"]
    assert "3 passes over `x_ptr`" in lines[6]
    assert profile.bytes_moved == 2 * profile.bytes_needed
    assert Profile.model_validate_json(profile.model_dump_json()) == profile


def test_the_trace_gives_each_launch_its_time_and_caps_the_gain():
    speed = measured(("add_kernel", 70), ("fill", 5), ("add_kernel", 80), host_us=400)
    profile = profile_of("streaming.add_twice", X, Y, speed=speed)
    assert [(k.time_us, k.basis) for k in profile.kernels] == [(70, "measured"), (80, "measured")]
    assert (profile.launches, profile.wrapper_kernels[0].name) == (3, "fill")
    assert profile.findings[0].gain == pytest.approx(155 / profile.floor_us)
    assert "wait for Python" in profile.notes[0]


@pytest.mark.parametrize(
    ("time", "torch_us", "at_floor"), [(136, 140, True), (136, 134, False), (150, 200, False)]
)
def test_the_floor_is_reached_within_5_percent_and_no_slower_than_pytorch(time, torch_us, at_floor):
    speed = measured(("add_kernel", time), torch_us=torch_us)
    assert profile_of("streaming.add", X, Y, speed=speed).at_floor is at_floor


def test_counters_add_detail_or_a_note():
    warm_up = Counters("add_kernel", stalls={"barriers": 0.5})
    last = Counters("add_kernel", stalls={"global memory": 0.8})
    text = profile_text(profile_of("streaming.add", X, Y, counters=CounterReport([warm_up, last])))
    assert "80% stalled on global memory" in text
    assert profile_of("streaming.add", X, Y, counters=CounterReport([], "No ncu.")).notes == [
        "No ncu."
    ]


def test_a_gap_gives_no_time_and_no_claim():
    profile = profile_of("wrappers.data_dependent", X)
    assert (profile.time_us, profile.at_floor, profile.findings) == (0, False, [])
    assert "could not be counted" in profile_text(profile)


def test_the_terminal_view_leaves_names_as_text():
    speed = measured(("add_kernel", 140), ("[/bold]copy[red]\x1b[2J", 100), ("add_kernel", 140))
    output = io.StringIO()
    show_profile(
        profile_of("streaming.add_twice", X, Y, speed=speed), Console(file=output, width=200)
    )
    assert r"[/bold]copy[red]\u001b[2J" in output.getvalue()
    assert "Fuse them" in output.getvalue()


def test_launches_are_counted_for_one_call_and_named_by_their_shape():
    one = dry_run_of("reductions.looped_norm", X, target="sm_90")
    (launch,), setup = one.launches, setup_of(one, "sm_90")
    setup.workloads = [replace(setup.workloads[0], shape={"n": n}) for n in (8, 16)]

    def profile_with(*shapes):
        launches = [replace(launch, shape=shape) for shape in shapes]
        return build_profile(setup, replace(one, launches=launches), None)

    even, uneven = profile_with(0, 1), profile_with(0, 1, 1)
    assert (even.launches_a_call, uneven.launches_a_call) == (1, 2)
    assert "A call makes 1 at every shape." in profile_text(even)
    assert "A call makes 1 at n=8; 2 at n=16." in profile_text(uneven)
    assert f"{launch.name} at n=16: " in profile_text(even)
