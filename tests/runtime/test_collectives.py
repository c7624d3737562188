"""The compressed collectives in real ranks, through their process group and through the host buffer."""

import pytest
import torch
from gradients import CASES

from rigd.runtime.sync.errorwatch import MOST_ERROR
from scripts.averages import ON_TWO_RIGS
from support.harness import SCRIPTS, environment, run

pytestmark = [pytest.mark.preload("torch"), pytest.mark.xdist_group("collectives")]

FEW, MANY = (1, 2, 7), (26, 32)
BOUNDS = {"int8": 2e-4, "int4": 0.025}
FLOAT_BOUNDS = {"exact": 1e-13, "bf16": 3e-5}
SIZES = [*FEW, *(pytest.param(size, marks=pytest.mark.slow) for size in MANY)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("collectives")

    def read(size):
        if device == "cuda" and size in MANY:
            pytest.skip("so many CUDA contexts do not fit on one consumer card")
        if not (folder / f"{size}.0.pt").exists():
            sizes, env = MANY if size in MANY else (*FEW, ON_TWO_RIGS), environment(RIGD_TEST_DEVICE=device)
            done = run("python", SCRIPTS / "averages.py", *sizes, cwd=folder, env=env)
            assert done.returncode == 0, done.stderr
        return [torch.load(folder / f"{size}.{rank}.pt", "cpu") for rank in range(size)]

    return read


@pytest.fixture(params=["group", "host"])
def ranks(request, saved):
    return lambda size: [found[request.param] for found in saved(size)]


def power_ratio(ours, exact, dim=None):
    return (ours.double() - exact).square().sum(dim) / exact.double().square().sum(dim)


def error(found, method, shape=(-1,), dim=None):
    return power_ratio(found[method].view(shape), found["mean"].view(shape), dim)


def assert_close_and_the_same(everyone):
    first, *others = everyone
    for name in first.keys() & CASES.keys() - {"inf", "nan", "zeros"}:
        for method, bound in BOUNDS.items():
            assert 0 < error(first[name], method) < bound, (name, method)
        for method in first[name].keys() - {"mean"}:
            assert all(torch.equal(other[name][method], first[name][method]) for other in others)


def assert_each_owns_its_shard(everyone):
    shards = [found["shards"] for found in everyone]
    for method in shards[0].keys() - {"sum", "own"}:
        bound = (BOUNDS | FLOAT_BOUNDS)[method]
        for rank, found in enumerate(shards):
            assert power_ratio(found[method][0], found["sum"]) < bound
            assert power_ratio(shards[0][method][1][rank], found["own"]) < bound
            assert torch.equal(found[method][1], shards[0][method][1])


@pytest.mark.parametrize("size", SIZES)
def test_all_ranks_get_the_same_bits_close_to_the_exact_mean(ranks, size):
    assert BOUNDS["int4"] < MOST_ERROR  # So auto does not step back on healthy gradients.
    assert_close_and_the_same(ranks(size))


@pytest.mark.parametrize("size", FEW)
def test_floating_point_methods_round_no_more_than_their_type(ranks, size):
    first = ranks(size)[0]
    for name in ("odd sizes", "tiny", "huge"):
        assert all(error(first[name], method) < bound for method, bound in FLOAT_BOUNDS.items())
    assert error(first["odd sizes"], "bf16") > 1e-7 and error(first["float64"], "exact") < 1e-30
    assert torch.equal(first["float16"]["bf16"], first["float16"]["exact"])


@pytest.mark.parametrize("size", SIZES)
def test_rank_r_owns_shard_r(ranks, size):
    assert_each_owns_its_shard(ranks(size))


def test_ranks_on_several_rigs_sum_in_teams_and_get_no_host_buffer(saved):
    everyone = saved(ON_TWO_RIGS)
    assert {found["unavailable"] for found in everyone} == {"the ranks are on several rigs"}
    assert_close_and_the_same([found["group"] for found in everyone])
    assert_each_owns_its_shard([found["group"] for found in everyone])


@pytest.mark.xdist_group("detail")
@pytest.mark.preload(None)
def test_they_work_under_torchs_detailed_debugging(tmp_path, device):
    env = environment(RIGD_TEST_DEVICE=device, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    done = run("python", SCRIPTS / "averages.py", "--brief", 2, 3, ON_TWO_RIGS, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    for size, transport in ((2, "group"), (3, "group"), (3, "host"), (ON_TWO_RIGS, "group")):
        everyone = [torch.load(tmp_path / f"{size}.{rank}.pt", "cpu")[transport] for rank in range(size)]
        assert_close_and_the_same(everyone)
        assert_each_owns_its_shard(everyone)


def test_shapes_that_do_not_fit_the_tensor_are_refused(saved):
    assert "a shard has 10 values" in saved(1)[0]["wrong shapes"]


def test_cards_use_the_fused_kernels(saved):
    assert [found["kernel problem"] for found in saved(7)] == [None] * 7


@pytest.mark.parametrize("size", SIZES)
def test_an_overflow_on_one_rank_reaches_all(ranks, size):
    for found in ranks(size):
        for method in found["inf"].keys() - {"mean"}:
            assert not found["inf"][method][100].isfinite() and found["inf"][method][-100:].isfinite().all()
            assert size in MANY or found["nan"][method][-5].isnan()


@pytest.mark.parametrize("size", SIZES)
def test_a_value_that_is_zero_on_every_rank_stays_zero(ranks, size):
    first = ranks(size)[0]
    for name in first.keys() & {
        "half pruned",
        "few zeros",
        "zeros",
        "rare rows",
        "short rare rows",
        "odd columns",
    }:
        is_zero = first[name]["mean"] == 0
        assert is_zero.any() and not any(first[name][method][is_zero].any() for method in BOUNDS), name


@pytest.mark.parametrize("size", SIZES)
def test_large_rows_leave_small_rows_their_precision(ranks, size):
    first, used = ranks(size)[0], torch.arange(600) % 3 == 0
    for name in first.keys() & {"rare rows", "short rare rows"}:
        for method, bound in BOUNDS.items():
            assert error(first[name], method, (600, -1), 1)[used].mean() < 1.5 * bound, (name, method)


@pytest.mark.parametrize("size", FEW)
def test_the_same_holds_for_columns(ranks, size):
    first = ranks(size)[0]
    for method, bound in {"int8": 4e-4, "int4": 0.075}.items():  # One column is 10,000 times the others.
        assert error(first["odd columns"], method, (192, 128), 0).nan_to_num().mean() < bound


@pytest.mark.parametrize("size", [2, 7])
def test_errors_average_out_over_steps(ranks, size):
    first = ranks(size)[0]
    assert power_ratio(first["repeated"], first["alike"]["mean"]) < error(first["alike"], "int4") / 30


@pytest.mark.parametrize("size", [2, 7])
def test_the_host_reads_nothing_and_scratch_does_not_grow_with_the_tensor(ranks, size):
    (reads, largest_bytes), (more_reads, larger_bytes) = ranks(size)[0]["watch"]
    assert (
        reads == more_reads == 0 and 0 < largest_bytes == larger_bytes <= 2 * 4 * 2**17
    )  # two messages in float32


def test_with_two_models_all_ranks_step_back_at_the_same_bucket(saved):
    (method, gradients), (others_method, others) = (found["two models"] for found in saved(2))
    assert method == others_method != "int4" and torch.equal(gradients, others)
