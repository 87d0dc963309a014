"""The one decoder, which reads what a candidate's process may have written."""

import json
import socket
from dataclasses import fields
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flopsmith.protocol import export, model, referee, runner
from flopsmith.protocol.channel import Channel, ChannelClosed, Fault, Request
from flopsmith.protocol.codec import Malformed, decode, encode
from flopsmith.protocol.errors import Disturbed, EnvironmentFault, InternalError, UsageError
from flopsmith.protocol.failures import Failure, FailureCode, FailureKind, Refused
from flopsmith.protocol.measurements import Sample, TimedCall, Trace
from flopsmith.protocol.runner import CallReport, Container, Dtype, Stage, StopTimer, TensorLayout

LAYOUT = TensorLayout("float16", (2, 3), (3, 1), 64)
TRACE = Trace("trace", [TimedCall(Sample(3.5, [1.0]), [(0, 1.25), (0, 1.25)])], ["k"], ["k"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


def through_json(value):
    return json.loads(json.dumps(encode(value)))


def test_arguments_keep_their_exact_types():
    items = [LAYOUT, Dtype("fp16", of_triton=True), True, 1, 1.0, float("inf"), "1", None]
    request = Stage("key", Container("dict", [Container("tuple", items)], ("args",)))
    again = decode(runner.RunnerRequest, through_json(request))
    assert repr(again) == repr(request)


@pytest.mark.parametrize(
    ("module", "about_an_app"), [(referee, model.AppRequest), (runner, model.AppJob)]
)
def test_every_request_can_be_served(module, about_an_app):
    declared = {
        kind
        for kind in [*(vars(module) | vars(export)).values(), *about_an_app.__subclasses__()]
        if isinstance(kind, type) and issubclass(kind, Request) and not kind.__subclasses__()
    }
    served = module.RefereeRequest if module is referee else module.RunnerRequest
    assert declared == set(get_args(served))


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (int, True),
        (int, 1.0),
        (float, "1"),
        (float, 10**400),
        (list[int], "12"),
        (tuple[int, int], [1]),
        (dict[int, int], {"one": 1}),
        (FailureKind, "sloppy"),
        (Failure, {"kind": "rule"}),
        (Failure, {"kind": "rule", "message": "", "more": 1}),
        (Failure, {"@": "Fault", "kind": "rule", "message": ""}),
        (Sample, {"span_us": float("nan"), "gaps_us": []}),
        (Sample, {"span_us": 1, "gaps_us": [2]}),
        (Sample, {"span_us": 1, "gaps_us": [float("nan")]}),
        (Trace, through_json(TRACE) | {"names": []}),
        (TensorLayout, through_json(LAYOUT) | {"strides": [-3, 1]}),
        (TensorLayout, through_json(LAYOUT) | {"shape": [2**40, 2**40]}),
    ],
)
def test_what_is_not_of_the_declared_type_is_malformed(kind, data):
    with pytest.raises(Malformed):
        decode(kind, data)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from([field.name for field in fields(CallReport)]), JSON)
def test_any_value_in_any_field_of_a_report_is_taken_whole_or_is_malformed(name, value):
    empty = {key: [] for key in ("on_constants", "by_pytorch", "aliases", "in_place", "changed")}
    report = CallReport(
        **{"results": [LAYOUT], "structure": "Tensor", "layouts": [LAYOUT], "launches": 1},
        **{"native": False, "trace": TRACE, "computed": {"mm": 3}, "copies": {}, "writes": 0},
        **{"mutated": [], "overrun": None, "clobbered": False, "configs": 1, **empty},
    )
    data = through_json(report) | {name: value}
    try:
        assert through_json(decode(CallReport, data)) == data
    except Malformed:
        assert value != through_json(report)[name] or isinstance(value, float | bool | int)


@pytest.mark.parametrize("kind", [UsageError, EnvironmentFault, InternalError, Disturbed])
def test_an_error_keeps_its_kind_across_processes(kind):
    with pytest.raises(kind, match="the cause") as raised:
        StopTimer().read_reply(through_json(Fault.of(kind("the cause"))))
    assert type(raised.value) is kind


def test_a_refusal_keeps_its_code_and_line():
    with pytest.raises(Refused) as raised:
        StopTimer().read_reply(through_json(Refused("out_of_bounds", "it wrote", 7).failure))
    assert raised.value.failure == Failure("rule", "it wrote", 7, "out_of_bounds")


def test_every_code_has_a_documented_kind():
    assert {Failure.of(code, "").kind for code in get_args(FailureCode)} == {*get_args(FailureKind)}


def test_a_channel_carries_an_answer_and_refuses_what_is_no_message():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(theirs).send(StopTimer().answer(TRACE))
        assert StopTimer().read_reply(Channel(ours).receive(1)) == TRACE
        assert not Channel(ours).has_message(0)
        theirs.sendall(b"\0\0\0\2[]")
        with pytest.raises(ChannelClosed):
            Channel(ours).receive(1)
