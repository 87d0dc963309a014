import pytest

from flopsmith.tuner.tune import tune
from tests.support.surface_judge import SurfaceJudge, settings
from tests.support.tuner_kernels import COPY, file_of

LAUNCH = 'copy[lambda meta: (triton.cdiv(n, meta["B"]),)](0, n{})'
LISTS = {
    "list": 'CONFIGS = [triton.Config({"B": 64}), triton.Config({"B": 16}, num_warps=1)]',
    "product": 'CONFIGS = [triton.Config({"B": b}, num_warps=w) for b in (64, 16) for w in (4, 1)]',
    "table": 'CONFIGS = [triton.Config({"B": b}, num_warps=w) for b, w in [(64, 4), (16, 1)]]',
    "function": """
        def configs():
            found = []
            for b, w in [(64, 4), (16, 1)]:
                found.append(triton.Config({"B": b}, num_warps=w))
            return found

        CONFIGS = configs()
        """,
}
AUTOTUNED = '@triton.autotune(configs=CONFIGS, key=["n"], reset_to_zero=["x"])' + COPY


def needle(launches):
    """Only the author's own list leads to the best config."""
    now = settings(launches[0])
    return 50 if (now["B"], now["num_warps"]) == (16, 1) else 100


@pytest.mark.parametrize("configs", LISTS.values(), ids=LISTS)
def test_the_listed_configs_seed_the_search_and_one_is_pinned(configs):
    source = file_of(AUTOTUNED, LAUNCH.format(""), configs)
    tuning = tune(SurfaceJudge(needle, 2**20), source, "thorough")
    expected = file_of(COPY, LAUNCH.format(", B=16, num_warps=1"))
    assert tuning.source.split() == expected.split()
    assert tuning.summary == "pinned one config, B 64 -> 16, num_warps 4 -> 1"


def test_a_config_is_pinned_even_if_none_is_faster():
    source = file_of(AUTOTUNED, LAUNCH.format(""), LISTS["list"])
    tuning = tune(SurfaceJudge(lambda _: 100, 2**20), source, "brief")
    assert tuning.source.split() == file_of(COPY, LAUNCH.format(", B=64")).split()


def test_a_pre_hook_keeps_its_one_config():
    configs = "def clear(args):\n    pass\n" + LISTS["table"].replace("=w", "=w, pre_hook=clear")
    source = file_of(AUTOTUNED, LAUNCH.format(""), configs)
    tuning = tune(SurfaceJudge(needle, 2**20), source, "thorough")
    assert 'configs=[triton.Config({"B": 16}, pre_hook=clear, num_warps=1)]' in tuning.source
    assert "def clear" in tuning.source
    assert LAUNCH.format("") in tuning.source


def test_heuristics_stay_and_follow():
    kernel = AUTOTUNED.replace("B: tl.constexpr", "B: tl.constexpr, EVEN: tl.constexpr").replace(
        "@triton.jit", '@triton.heuristics({"EVEN": lambda a: a["n"] % a["B"] == 0})\n@triton.jit'
    )
    judge = SurfaceJudge(needle, 2**20 + 16)
    tuning = tune(judge, file_of(kernel, LAUNCH.format(""), LISTS["list"]), "thorough")
    assert judge.launches(tuning.source)[0].constants == {"B": 16, "EVEN": True}
    assert "EVEN=" not in tuning.source


def test_a_constant_that_the_author_varied_is_searched_whatever_it_does():
    kernel = AUTOTUNED.replace(
        "B: tl.constexpr):", "B: tl.constexpr, WAY: tl.constexpr):\n    n += WAY - WAY"
    )
    configs = 'CONFIGS = [triton.Config({"B": 64, "WAY": way}) for way in (1, 3)]'
    judge = SurfaceJudge(lambda launches: 100 / launches[0].constants["WAY"], 2**20)
    tuning = tune(judge, file_of(kernel, LAUNCH.format(""), configs), "brief")
    assert tuning.summary == "pinned one config, WAY 1 -> 3"


def test_arguments_after_a_star_are_not_taken_for_the_config():
    launch = LAUNCH.replace("(0, n{})", "(*[0], n{})")
    tuning = tune(
        SurfaceJudge(needle, 2**20), file_of(AUTOTUNED, launch.format(""), LISTS["list"]), "brief"
    )
    assert launch.format(", B=16, num_warps=1") in tuning.source
