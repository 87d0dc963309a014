from dataclasses import replace

import pytest

from flopsmith.protocol.failures import Failure
from flopsmith.protocol.launches import DryRun
from flopsmith.tuner.config_lists import MOST_PROPOSED, has_config_list
from flopsmith.tuner.tune import tune, with_first_config
from tests.support.surface_judge import SurfaceJudge, settings
from tests.support.tuner_kernels import COPY, GROUPED_GEMM, WHOLE_ROW, file_of

ROWS = [(2**size, warps) for size in (7, 9, 11, 13) for warps in (1, 2, 8, 16)]
BY_META = 'copy[lambda meta: (triton.cdiv(n, meta["B"]),)](0, n)'
AUTOTUNED = '@triton.autotune(CONFIGS, key=["n"])' + COPY


def plain(rows):
    listed = "".join(f"    dict(B={b}, num_warps={w}),  # A guess.\n" for b, w in rows)
    top = f"CONFIGS = [\n{listed}]\nCONFIG = CONFIGS[0]"
    return file_of(COPY, 'copy[(triton.cdiv(n, CONFIG["B"]),)](0, n, **CONFIG)', top)


def by_helper(rows):
    top = 'def config(b, w):\n    return triton.Config({"B": b}, num_warps=w)\n'
    top += f"CONFIGS = [{', '.join(f'config{row}' for row in rows)}]"
    return file_of(AUTOTUNED, BY_META, top)


def only(**best):
    return lambda launches: 50 if settings(launches[0]).items() >= best.items() else 100


def tried(tuning, *labels):
    return {tuple(trial.config[label] for label in labels) for trial in tuning.trials}


@pytest.mark.parametrize("listing", [plain, by_helper])
def test_the_shortest_search_tries_every_proposed_config(listing):
    assert len(ROWS) == MOST_PROPOSED
    judge = SurfaceJudge(only(B=8192, num_warps=1), 2**20)
    tuning = tune(judge, listing(ROWS), "brief", scale=0)
    assert tried(tuning, "B", "num_warps") == set(ROWS)
    assert settings(judge.launches(tuning.source)[0])["B"] == 8192
    assert has_config_list(listing(ROWS))
    assert not has_config_list(tuning.source)


def test_configs_past_the_limit_are_not_promised():
    tuning = tune(SurfaceJudge(only(), 2**20), plain([*ROWS, (64, 4)]), "brief", scale=0)
    assert len(tuning.trials) == MOST_PROPOSED


def test_the_winner_is_left_alone_in_a_plain_list():
    source = plain(ROWS[:3])
    judge = SurfaceJudge(only(num_warps=8), 2**20)
    assert "CONFIGS = [dict(B=128, num_warps=8)]\n" in tune(judge, source, "brief").source
    assert "CONFIGS = [dict(B=128, num_warps=1)]\n" in with_first_config(judge, source)


class SmallCard(SurfaceJudge):
    """A block of over 1024 does not fit, and one of 64 does not compile."""

    def dry_run(self, source):
        size = self.launches(source)[0].constants["B"]
        if size > 1024 or size == 64:
            return DryRun(failure=Failure.of("does_not_fit" if size > 64 else "compile", "no"))
        return super().dry_run(source)


def test_a_first_config_that_is_too_large_gives_way_and_stays_in_the_table():
    judge, source = SmallCard(only(B=128), 2**20), plain([(8192, 1), (2048, 2), (512, 8), (128, 4)])
    assert "CONFIGS = [dict(B=512, num_warps=8)]\n" in with_first_config(judge, source)
    tuning = tune(judge, source, "brief", scale=0)
    assert "CONFIGS = [dict(B=128, num_warps=4)]\n" in tuning.source
    assert {trial.config["B"] for trial in tuning.trials if trial.dropped} == {8192, 2048}


@pytest.mark.parametrize("rows", [[(64, 1), (512, 8)], [(8192, 1), (2048, 2)]])
def test_another_fault_or_a_list_with_no_fit_is_left_for_the_judge(rows):
    assert with_first_config(SmallCard(only(), 2**20), plain(rows)) == plain(rows)


def test_a_list_that_the_host_chooses_from_is_no_proposal():
    assert not has_config_list(plain(ROWS).replace("CONFIGS[0]", "CONFIGS[len(__name__)]"))


def test_flags_and_values_that_only_the_host_reads_are_tried():
    kernel = COPY.replace("B: tl.constexpr", "B: tl.constexpr, FAST: tl.constexpr")
    top = 'CONFIGS = [{"WAVES": 1, "FAST": False}, {"WAVES": 3, "FAST": True}]'
    launch = 'copy[(132 * CONFIGS[0]["WAVES"],)](0, n, 64, CONFIGS[0]["FAST"])'

    def cost(launches):
        return 50 if (launches[0].grid[0], launches[0].constants["FAST"]) == (396, True) else 100

    tuning = tune(SurfaceJudge(cost, 2**20), file_of(kernel, launch, top), "brief")
    assert 'CONFIGS = [{"WAVES": 3, "FAST": True}]' in tuning.source


def test_an_option_that_a_config_leaves_out_has_its_default():
    top = 'CONFIGS = [triton.Config({"B": 64}, num_warps=1), triton.Config({"B": 16})]'
    tuning = tune(SurfaceJudge(only(), 2**20), file_of(AUTOTUNED, BY_META, top), "brief", scale=0)
    assert tried(tuning, "B", "num_warps") == {(64, 1), (16, 4)}


def test_the_autotuner_stays_where_the_host_asks_for_its_choice():
    source = by_helper(ROWS[:3]) + '    return copy.best_config.kwargs["B"]\n'
    judge = SurfaceJudge(only(num_warps=8), 2**20)
    pinned = tune(judge, source, "brief").source
    assert 'autotune([triton.Config({"B": 128}, num_warps=8)]' in pinned
    assert tune(judge, pinned, "brief").source is None


def test_entries_of_one_dict_keep_their_own_roles():
    top = "C = dict(P=64, Q=64, R=32, G=8, B=1024)"
    body = """
        grid = (triton.cdiv(n, C["P"]) * triton.cdiv(n, C["Q"]),)
        gemm[grid](0, n, n, n, C["P"], C["Q"], C["R"], C["G"])
        whole_row[(triton.cdiv(n, C["P"]),)](0, n, C["B"])
        """
    tuning = tune(SurfaceJudge(only(), 1024), file_of(GROUPED_GEMM + WHOLE_ROW, body, top), "brief")
    assert tuning.trials[0].config.keys() & set("PQRGB") == set("PQRG")


def test_a_program_is_timed_once_however_many_configs_compile_to_it():
    class DeafToWarps(SurfaceJudge):
        def launches(self, source):
            launches = super().launches(source)
            return [replace(launch, digest=str(launch.constants)) for launch in launches]

    judge = DeafToWarps(only(B=512), 2**20)
    tuning = tune(judge, plain(ROWS[:8]), "thorough")
    timed = [judge.launches(source)[0].digest for batch in judge.batches for source in batch]
    assert len(timed) == len(set(timed))
    assert "compiles to the same program" in tuning.table(99)
    assert "B=512" in tuning.source


def test_what_lost_an_earlier_search_is_not_tried_again():
    judge = SurfaceJudge(only(B=512), 2**20)
    first = tune(judge, plain(ROWS), "brief")
    second = tune(judge, first.source, "thorough", known=first.trials)
    again = tried(first, "B", "num_warps") & tried(second, "B", "num_warps")
    assert {size for size, _ in again} == {512}
