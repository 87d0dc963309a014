"""The calls that are made from a recorded one, and what the source says about them."""

from dataclasses import replace

import pytest
import torch

from flopsmith.export.domain_guard import GuardedParameter, Signature, domain_tests
from flopsmith.protocol.failures import Refused
from flopsmith.protocol.runner import Execution
from flopsmith.worker.runtime.calls import flatten
from flopsmith.worker.runtime.expected import expected_of_pytorch, nudge
from flopsmith.worker.variations import arguments, data, judging, settings, sizes
from flopsmith.worker.variations.clues import Clues
from flopsmith.worker.variations.coverage import Coverage, domain_of
from flopsmith.worker.variations.describing import describe
from flopsmith.worker.variations.sentinels import TestedIntegers as Watching
from flopsmith.worker.variations.variation import Base, Pin, Variation

SOURCE = """
LIMIT = 2**12
TABLE = {"gelu": 0, "relu": 1}

def unused(mode):
    return mode == "never"

def f(x, index, act="gelu", window=4, *, causal=False):
    if window > 64 or x.shape[1] > LIMIT:
        return TABLE[act]
"""


def call_of(**args):
    return describe(flatten({"function": "f", "args": args}))


def base_of(call, source=SOURCE, **execution):
    clues = Clues(source, "f")
    return Base(call, Execution(**execution), [], clues, set(), set(), {}, False, set())


def every(kind, base):
    return [variation for alternatives in kind(base) for variation in alternatives]


@pytest.fixture
def scatter():
    torch.manual_seed(0)
    return call_of(x=torch.randn(20, 8), index=torch.randperm(20)[:6].clamp(max=19).unique())


def test_settings_take_the_values_in_the_signature_and_the_source(scatter):
    tried = [v.call.described["kwargs"] for v in every(settings.settings, base_of(scatter))]
    assert {"act": "relu"} in tried
    assert {"act": "never"} not in tried
    assert {"causal": True} in tried
    assert {1, 5, 64, 65} <= {kwargs.get("window") for kwargs in tried}


def test_zero_is_required_of_a_number_that_may_be_none():
    def duty_at_zero(source):
        base = base_of(call_of(x=torch.randn(6, 8), most=1.5), source)
        return next(v.duty for v in every(settings.settings, base) if v.phrase.endswith("= 0.0"))

    assert duty_at_zero("def f(x, most=None): pass") == "required"
    assert duty_at_zero("def f(x, most): pass") == "optional"


def test_sizes_pass_the_constants_in_the_source(scatter):
    widths = {
        variation.call.made(0)[0].shape[1] for variation in every(sizes.large, base_of(scatter))
    }
    assert {4096, 4099} <= widths


@pytest.mark.parametrize("count", [1, 3, 50, 1100])
def test_more_indices_stay_valid_and_distinct(scatter, count):
    label = scatter.inputs["args", "index"].axes[0].label
    x, index, _ = scatter.with_sizes({label: count}).made(0)
    assert len(index.unique()) == count
    assert 0 <= index.min() <= index.max() < len(x)


def test_offsets_follow_their_total_and_their_batch():
    offsets = torch.tensor([0, 4, 8, 12])
    call = call_of(x=torch.randn(12, 8), offsets=offsets, w=torch.randn(3))
    x, offsets, w, _ = call.with_sizes({"12": 50, "3": 7}).made(0)
    assert (len(offsets), offsets[0], offsets[-1]) == (len(w) + 1, 0, len(x)) == (8, 0, 50)
    assert (offsets.diff() >= 0).all()


def test_a_layout_keeps_its_order_and_gaps_at_other_sizes():
    call = call_of(x=torch.randn(40, 9)[:, :6].t())
    assert call.made(0)[0].stride() == (1, 9)
    assert call.with_sizes({"6": 10}).made(0)[0].stride() == (1, 13)


def test_a_strided_call_has_its_twins_values(scatter):
    variations = every(arguments.strides, base_of(scatter))
    assert len(variations) == 5
    for variation in variations:
        one, twin = (call.made(1)[:2] for call in (variation.call, variation.twin.call))
        assert all(map(torch.equal, one, twin))
        assert not all(tensor.is_contiguous() for tensor in one)


def test_only_sentinels_that_the_original_tests_for_are_tried(scatter):
    def least(**execution):
        variations = every(data.integers, base_of(scatter, **execution))
        return min(int(variation.call.made(0)[1].min()) for variation in variations)

    assert (least(), least(tested=[(1, -100)])) == (0, -100)


def test_a_size_that_divides_another_takes_other_ratios():
    call = call_of(q=torch.randn(8, 5), k=torch.randn(2, 5))
    heads = {tuple(len(t) for t in v.call.made(0)[:2]) for v in every(sizes.ratios, base_of(call))}
    assert {(6, 2), (2, 2), (8, 4), (8, 8)} <= heads


def test_a_group_size_changes_with_the_number_of_groups_and_passes_new_constants():
    call = call_of(x=torch.randn(4096), scales=torch.randn(32), blocksize=128)
    base = replace(base_of(call, "def f(x, scales, blocksize): pass"), new_integers={512})
    made = [variation.call.made(0) for variation in every(settings.settings, base)]
    assert {(128, 32), (4, 1024)} <= {(len(scales), size) for _, scales, size, _ in made}


def test_a_number_of_groups_gets_a_width_that_it_divides():
    base = base_of(call_of(x=torch.randn(5, 97)), "def f(x, groups=1): pass")
    made = [variation.call.made(0) for variation in every(settings.settings, base)]
    assert (98, 2) in {(x.shape[1], groups) for x, groups, _ in made}


def test_tensors_of_one_shape_are_masked_together_unless_the_source_asks_for_finite_data():
    call = call_of(out=torch.randn(3, 8), a=torch.randn(6), b=torch.randn(6))

    def masked(source):
        made = (v.call.made(0)[:3] for v in every(data.floats_together, base_of(call, source)))
        return {tuple(bool(tensor.isinf().any()) for tensor in tensors) for tensors in made}

    assert (False, True, True) in masked("def f(out, a, b): return softmax(a)")
    assert masked('def f(out, a, b): "For finite scores."; softmax(a)') == {(False,) * 3}


def test_integers_that_index_no_axis_are_also_negative():
    call = call_of(stamps=torch.arange(20) * 1000)
    assert any(v.call.made(0)[0].min() < 0 for v in every(data.integers, base_of(call)))


def test_another_index_counts_on_real_ties_and_not_on_those_that_rounding_makes():
    by_phrase = {v.phrase: v for v in every(data.floats, base_of(call_of(x=torch.randn(6, 8))))}
    expected = expected_of_pytorch(lambda x: x.argmax(1), (torch.zeros(6, 8),), None, tf32=False)
    last = [torch.full((6,), 7)]
    judging.judge(by_phrase["with `x` scaled by 1e-08"], expected, last, expected)
    with pytest.raises(Refused):
        judging.judge(by_phrase["with `x` full of ties"], expected, last, expected)


def test_pytorch_operators_show_their_sentinels_and_their_races():
    scores, labels = torch.randn(3, 5), torch.tensor([1, 1, 4])
    with Watching([scores, labels]) as watching:
        torch.nn.functional.cross_entropy(scores, labels, ignore_index=-7)
        torch.zeros(5, 5).index_add_(0, labels, scores)
        _ = labels >= 0
        assert not watching.races
        torch.zeros(5, 5)[labels] = scores
    assert watching.found == {(1, -7), (1, -1), (1, 0)}
    assert watching.races


def test_the_guard_admits_what_passed_and_not_what_failed():
    call = call_of(x=torch.randn(6, 8), y=torch.randn(6, 8))
    source = "def f(x, y, window=4): pass"
    base = replace(base_of(call, source), is_pytorch=True)
    coverage = Coverage("f", base.clues, [call])
    failing = ("= 0", "in float64", "axis 0 of `x` at 0", "axis 0 of `y` at 1, and")
    for kind in (settings.settings, arguments.dtypes, sizes.small, sizes.apart):
        for variation in every(kind, base):
            fails = any(phrase in variation.phrase for phrase in failing)
            coverage.exclude(variation) if fails else coverage.passed.append(variation)
    parameters = [GuardedParameter(name, at) for at, name in enumerate(["x", "y", "window"])]
    guard = " and ".join(domain_tests(domain_of([coverage]), Signature(parameters), "span"))

    def admits(x, y, window=4):
        return eval(guard, {"torch": torch, "x": x, "y": y, "window": window})

    x = torch.ones(3, 5)
    assert admits(x, x, 1000)
    assert admits(x.half(), x.half())
    assert not admits(x, x, 0)
    assert not admits(x.double(), x.double())
    assert not admits(x[:0], x[:0])
    assert not admits(x, x[:1])


def guard_after(call, fails, source="def f(x, y): pass"):
    """Of a PyTorch original, for a candidate that fails these topics and passes all else."""
    base = replace(base_of(call, source), is_pytorch=True)
    coverage = Coverage("f", base.clues, [call])
    for kind in (arguments.dtypes, sizes.apart, sizes.ranks):
        for variation, *_ in kind(base):
            if variation.topic in fails:
                coverage.exclude(variation)
            elif variation.topic != "axes apart":
                coverage.passed.append(variation)
    coverage.pin_what_pytorch_also_takes(call)
    signature = Signature([GuardedParameter("x", 0), GuardedParameter("y", 1)])
    guard = " and ".join(domain_tests(domain_of([coverage]), signature, "span"))
    return lambda x, y: eval(guard, {"torch": torch, "x": x, "y": y})


def test_no_broadcast_or_promotion_slips_through_at_another_rank_or_dtype():
    call = call_of(x=torch.randn(6, 8), y=torch.randn(6, 8))
    admits, x = guard_after(call, {"broadcasts", "mixed dtypes"}), torch.ones(4, 5, 6)
    assert admits(x, x)
    assert admits(x.bfloat16(), x.bfloat16())
    assert not admits(x, x[:, :1])
    assert not admits(torch.ones(8, 8), torch.ones(8))
    assert not admits(x.half(), x)


def test_tensors_of_different_shapes_keep_their_ranks_if_both_had_to_change():
    admits = guard_after(call_of(x=torch.randn(6, 8), y=torch.randn(6)), {"broadcasts"})
    assert admits(torch.ones(3, 4), torch.ones(3))
    assert not admits(torch.ones(3, 4), torch.ones(1))
    assert not admits(torch.ones(3, 3, 4), torch.ones(3))


def test_switches_are_flags_optionals_and_one_value_of_a_number_that_is_off():
    source = "def f(x, eps=1e-5, smoothing=0.0, window=-1, causal=False, cap: float = None): pass"
    base = base_of(call_of(x=torch.randn(6, 8)), source)
    tried = [next(iter(ways)).call.described["kwargs"] for ways in settings.switches(base)]
    assert tried == [{"causal": True}, {"smoothing": 0.3}, {"window": 11}, {"cap": 0.7}]


def test_a_flag_is_also_tried_with_the_axes_that_it_may_swap():
    call = call_of(g=torch.randn(40, 4), offsets=torch.tensor([0, 13, 22, 40]))
    base = base_of(call, "def f(g, offsets, head_first=False): pass")
    made = [variation.call.made(0) for variation in every(settings.switches, base)]
    assert [(g.shape, int(offsets[-1])) for g, offsets, *_ in made] == [
        ((40, 4), 40),
        ((4, 40), 40),
    ]


def test_offsets_that_were_none_are_guessed_as_segments_of_an_axis():
    base = base_of(call_of(x=torch.randn(4, 40)), "def f(x, cu_seqlens=None): pass")
    guess = every(settings.switches, base)[0].call
    assert guess.made(0)[1].tolist() == [0, 13, 21, 40]
    assert guess.with_sizes({"40": 90}).made(0)[1][-1] == 90


def test_a_flag_that_the_original_never_took_goes_to_it():
    call = call_of(x=torch.randn(6, 8))
    base = base_of(call, "def f(x, causal=False): pass")
    flipped, coverage = every(settings.switches, base)[0], Coverage("f", base.clues, [call])
    coverage.note_untaken(flipped)
    coverage.pin_what_was_never_taken()
    assert [found.allowed for found in coverage.conditions()] == [[False]]


def test_a_weight_may_have_its_own_dtype_and_one_of_two_like_operands_goes_to_the_original():
    call = call_of(q=torch.randn(6, 8).half(), k=torch.randn(6, 8).half(), w=torch.randn(8).half())
    duties = {v.phrase: v.duty for v in every(arguments.dtypes, base_of(call))}
    assert [duties[f"with `{name}` in float32"] for name in "qkw"] == [
        *["optional"] * 2,
        "required",
    ]


def test_tensors_are_also_channels_last_and_transposed_together():
    call = call_of(x=torch.randn(2, 3, 4, 5), y=torch.randn(2, 3, 4, 5))
    made = [variation.call.made(0)[:2] for variation in every(arguments.strides, base_of(call))]
    assert any(x.is_contiguous(memory_format=torch.channels_last) for x, _ in made)
    assert any(x.mT.is_contiguous() and y.mT.is_contiguous() for x, y in made)


def test_an_overflow_is_a_result_that_was_finite_and_is_not():
    def of(*values):
        return expected_of_pytorch(torch.exp, (torch.tensor(values),), None, tf32=False)

    assert judging.overflows(of(1.0, 500.0), of(1.0, 2.0))
    assert not judging.overflows(of(1.0, 50.0), of(1.0, 2.0))
    assert not judging.overflows(of(1.0, 500.0), of(1.0, torch.inf))


def test_a_nan_may_spread_but_not_vanish():
    def tried(source):
        base = replace(base_of(call_of(x=torch.randn(6)), source), is_pytorch=True)
        return every(data.some_nan, base)

    variation, not_at_the_start = tried("def f(x): return x.softmax(0)")
    assert not_at_the_start.call.made(0)[0].isnan().tolist() == [False, True, False] * 2
    expected = expected_of_pytorch(torch.exp, variation.call.made(0)[:1], None, tf32=False)
    judging.judge(variation, expected, [torch.full((6,), torch.nan)], expected)
    with pytest.raises(Refused, match="NaN"):
        judging.judge(variation, expected, [torch.ones(6)], expected)
    assert variation.duty == "required"
    assert {one.duty for one in tried("def f(x): return x.relu()")} == {"optional"}
    assert {one.duty for one in tried('def f(x): "Keeps NaN."; x.relu()')} == {"required"}
    assert not tried('def f(x): "For finite x."; x.exp()')


def test_a_selecting_kernel_gets_ties_that_no_rounding_parts():
    base = base_of(call_of(x=torch.rand(6, 8)), "def f(x): return tl.argmax(x, 0)")
    made = (variation.call.made(0)[0] for variation in every(data.floats, base))
    assert any(len(x.unique()) == 2 and torch.equal(nudge(x), x) for x in made)


def test_sizes_that_differ_are_also_equal():
    base = base_of(call_of(x=torch.randn(6, 8)))
    assert [v.call.made(0)[0].shape for v in every(sizes.coinciding, base)] == [(6, 6), (8, 8)]


def test_any_segment_may_be_empty_and_a_length_may_fill_its_last_page():
    def tried(*values):
        base = base_of(call_of(x=torch.randn(50, 8), n=torch.tensor(values)))
        return [variation.call.made(0)[1].tolist() for variation in every(data.integers, base)]

    offsets = tried(0, 13, 22, 50)
    assert all(empty in offsets for empty in ([0, 0, 22, 50], [0, 13, 13, 50], [0, 13, 50, 50]))
    assert [32, 5, 16] in tried(45, 5, 19)


def coverage_of(*calls, source="def f(x, y): pass"):
    return Coverage("f", Clues(source, "f"), list(calls))


def admits(coverage, **args):
    signature = Signature([GuardedParameter(name, at) for at, name in enumerate(args)])
    tests = domain_tests(domain_of([coverage]), signature, "span")
    return all(eval(test, {"torch": torch, **args}) for test in tests)


def test_a_guard_on_an_axis_admits_the_example_at_each_of_its_ranks():
    channels, shapes = torch.ones(6), [(2, 6, 4), (2, 6, 4, 8)]
    coverage = coverage_of(*(call_of(x=torch.randn(shape), y=channels) for shape in shapes))
    coverage.pin(Pin(("args", "x"), "tie", 1))
    assert all(admits(coverage, x=torch.ones(shape), y=channels) for shape in shapes)
    assert not admits(coverage, x=torch.ones(2, 1, 6), y=channels)
    assert not admits(coverage, x=torch.ones(2, 6), y=channels)


def test_reading_the_conditions_changes_nothing():
    calls = [call_of(x=torch.randn(shape), y=torch.ones(6)) for shape in [(2, 6), (2, 6, 4)]]
    read = coverage_of(*calls)
    unread = Coverage("f", read.clues, calls)
    for coverage in (read, unread):
        coverage.pin(Pin(("args", "x"), "tie", 1))
    assert [(found.feature, found.allowed) for found in read.conditions()] == [("rank", [2, 3])]
    assert read == unread


def test_a_number_between_the_recorded_ones_is_left_out_only_if_it_failed():
    calls = [call_of(x=torch.randn(6), y=y) for y in (-1.0, 1.0, 0.0)]
    between = Variation("", "", calls.pop(), (Pin(("args", "y"), "range"),))
    coverage = coverage_of(*calls)
    coverage.exclude(between)
    assert not list(coverage.conditions())
    coverage.note_wrong(between)
    assert [admits(coverage, x=None, y=y) for y in (-1.0, 0.0, 1.0)] == [True, False, True]


@pytest.mark.parametrize(
    ("body", "has_ties"),
    [
        ("return x.topk(2).values", True),
        ("return torch.sort(x)[0]", True),
        ("top, _ = x.topk(2); return top", True),
        ("return x.topk(2)", False),
        ("return x.argsort()[0]", False),
        ("return x.topk(2).values, x.topk(2).indices", False),
    ],
)
def test_a_selection_gets_ties_if_only_its_values_are_used(body, has_ties):
    base = base_of(call_of(x=torch.randn(6, 8)), f"def f(x): {body}")
    topics = {variation.topic for variation in every(data.floats, replace(base, is_pytorch=True))}
    assert ("ties" in topics) == has_ties
