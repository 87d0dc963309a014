import pytest

from flopsmith.profiler.bottlenecks.finding import Finding
from flopsmith.profiler.techniques import Technique, all_ideas
from tests.support.scripted_judge import make_finding, make_setup


@pytest.mark.parametrize(
    ("given", "stored"), [(Technique.SPLIT_K, "split-K"), ("vectorised loads", "vectorised loads")]
)
def test_a_finding_stores_readable_text_and_loads_any(given, stored):
    finding = Finding(**make_finding("small_grid").model_dump() | {"technique": given})
    assert Finding.model_validate_json(finding.model_dump_json()).technique == stored


@pytest.mark.parametrize(
    ("target", "offered"), [("sm_90", True), ("sm_80", False), ("gfx942", False)]
)
def test_descriptors_are_suggested_only_with_a_copy_engine(target, offered):
    assert (Technique.TENSOR_DESCRIPTORS in dict(all_ideas(make_setup(target)))) is offered
