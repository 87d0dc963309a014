import pytest

from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.sandbox.cluster.roster import Roster

SEALED = {"name": "local", "means": "namespaces + Landlock", "gaps": []}
LEAKY = {"name": "local", "means": "Landlock", "gaps": ["UDP stays open."]}
OPEN = {"name": "local", "means": "no isolation", "gaps": ["All."], "admits_model_code": False}
REPORTS = {
    "sealed": {"isolation": SEALED, "reply": {"missing": []}},
    "leaky": {"isolation": LEAKY, "reply": {"missing": []}},
    "open": {"isolation": OPEN, "reply": {"missing": []}},
    "bare": {"isolation": SEALED, "reply": {"missing": ["triton"]}},
    "dead": {"place_lost": "It is gone."},
}


def nodes(*ids, cpus=4, gpus=0):
    return [{"id": each, "name": each, "cpus": cpus, "gpus": gpus} for each in ids]


def examine(ids):
    return [REPORTS[each.rstrip("2")] for each in ids]


def test_it_reports_the_weakest_node_and_leaves_out_those_that_cannot_serve():
    roster = Roster(nodes(*REPORTS), examine)
    assert roster.ids() == ["sealed", "leaky"]
    assert str(roster.isolation) == "ray (2 nodes, 3 left out; Landlock)"
    assert roster.isolation.gaps == ("On 1 of 2 nodes: UDP stays open.",)
    assert roster.isolation.admits_model_code
    assert (roster.capacity(), roster.needs()) == (4, {"num_cpus": 2})


def test_a_cluster_that_isolates_nothing_admits_no_model_code():
    assert not Roster(nodes("open", "open2"), examine).isolation.admits_model_code


def test_a_node_that_joins_must_isolate_as_well_as_was_said():
    roster = Roster(nodes("sealed"), examine)
    roster.update(nodes("sealed2", "leaky", "open"), examine)
    assert roster.ids() == ["sealed2"]


def test_where_there_are_gpus_only_their_nodes_work():
    roster = Roster(nodes("leaky") + nodes("sealed", cpus=0, gpus=8), examine)
    assert (roster.ids(), roster.capacity(), roster.isolation.gaps) == (["sealed"], 8, ())
    assert roster.needs() == {"num_cpus": 0, "num_gpus": 1}


def test_a_cluster_without_triton_is_refused():
    with pytest.raises(EnvironmentFault, match="lacks triton"):
        Roster(nodes("bare"), examine)
