import pytest

from flopsmith.protocol.errors import EnvironmentFault
from flopsmith.protocol.sandbox import Isolation, Node
from flopsmith.sandbox.ray import UsableNodes

REPORTS = {
    "sealed": Isolation("local", "namespaces + Landlock"),
    "leaky": Isolation("local", "Landlock", ("UDP stays open.",)),
    "open": Isolation("local", "no isolation", ("All.",), admits_model_code=False),
    "bare": "it lacks triton.",
    "dead": "It is gone.",
}


def nodes(*ids, cpus=4, gpus=0):
    return [Node(name, name, cpus, gpus) for name in ids]


def probe(ids):
    return [REPORTS[name.rstrip("2")] for name in ids]


def test_it_reports_the_weakest_node_and_leaves_out_those_that_cannot_serve():
    usable = UsableNodes(nodes(*REPORTS), probe)
    assert usable.ids() == ["sealed", "leaky"]
    assert str(usable.isolation) == "ray (2 nodes, 3 left out; Landlock)"
    assert usable.isolation.gaps == ("On 1 of 2 nodes: UDP stays open.",)
    assert usable.isolation.admits_model_code
    assert (usable.capacity(), usable.cpus, usable.gpus) == (4, 2, 0)


def test_a_cluster_that_isolates_nothing_admits_no_model_code():
    assert not UsableNodes(nodes("open", "open2"), probe).isolation.admits_model_code


def test_a_node_that_joins_must_isolate_as_well_as_was_said():
    usable = UsableNodes(nodes("sealed"), probe)
    usable.update(nodes("sealed2", "leaky", "open"), probe)
    assert usable.ids() == ["sealed2"]


def test_where_there_are_gpus_only_their_nodes_work():
    usable = UsableNodes(nodes("leaky") + nodes("sealed", cpus=0, gpus=8), probe)
    assert (usable.ids(), usable.capacity(), usable.isolation.gaps) == (["sealed"], 8, ())
    assert (usable.cpus, usable.gpus) == (0, 1)


def test_a_cluster_without_triton_is_refused():
    with pytest.raises(EnvironmentFault, match="lacks triton"):
        UsableNodes(nodes("bare"), probe)
