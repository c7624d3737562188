"""The arithmetic of int8 and int4, over real gloo, and the routes that their codes take."""

import math
import random

import pytest
import torch

from rigd.costmodel.methods import SENT_BYTES
from rigd.runtime.ddp import codec, hooks, routes, tiles
from rigd.runtime.ddp.errorwatch import MOST_ERROR
from scripts import averages
from support.harness import SCRIPTS, environment, run

pytestmark = pytest.mark.xdist_group("codecs")

FEW, MANY = (1, 2, 7), (26, 32)
BOUNDS = {"int8": 4e-4, "int4": 0.075}
SIZES = [*FEW, *(pytest.param(size, marks=pytest.mark.slow) for size in MANY)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("codecs")

    def results(size):
        if device == "cuda" and size in MANY:
            pytest.skip("so many CUDA contexts do not fit on one consumer card")
        if not (folder / f"{size}.0.pt").exists():
            sizes, env = FEW if size in FEW else MANY, environment(RIGD_TEST_DEVICE=device)
            done = run("python", SCRIPTS / "averages.py", *sizes, cwd=folder, env=env)
            assert done.returncode == 0, done.stderr
        return [torch.load(folder / f"{size}.{rank}.pt", "cpu") for rank in range(size)]

    return results


def error(found, method, shape=(-1,), dim=None):
    ours, exact = found[method].double().view(shape), found["exact"].view(shape)
    return (ours - exact).square().sum(dim) / exact.square().sum(dim)


@pytest.mark.parametrize("size", SIZES)
def test_all_ranks_get_the_same_bits_close_to_the_exact_mean(ranks, size):
    first, *others = ranks(size)
    assert BOUNDS["int4"] < MOST_ERROR  # So auto does not step back on sound gradients.
    for name in first.keys() & averages.CASES.keys() - {"inf", "nan", "zeros"}:
        for method, bound in BOUNDS.items():
            assert 0 < error(first[name], method) < bound, (name, method)
            assert all(torch.equal(other[name][method], first[name][method]) for other in others)


@pytest.mark.parametrize("size", SIZES)
def test_an_overflow_on_one_rank_reaches_all(ranks, size):
    for found in ranks(size):
        for method in BOUNDS:
            assert not found["inf"][method][100].isfinite() and found["inf"][method][-100:].isfinite().all()
            assert size in MANY or found["nan"][method][-5].isnan()


@pytest.mark.parametrize("size", SIZES)
def test_large_rows_leave_small_rows_their_precision_and_zero_rows_zero(ranks, size):
    first = ranks(size)[0]
    for name in first.keys() & {"rare rows", "short rare rows"}:
        for method, bound in BOUNDS.items():
            rows, used = first[name][method].view(600, -1), torch.arange(600) % 3 == 0
            assert not rows[~used].any()
            assert error(first[name], method, (600, -1), 1)[used].mean() < 1.5 * bound, (name, method)


@pytest.mark.parametrize("size", FEW)
def test_the_same_holds_for_columns_and_for_a_bucket_of_zeros(ranks, size):
    first = ranks(size)[0]
    for method, bound in BOUNDS.items():
        assert not first["zeros"][method].any()
        assert not first["odd columns"][method].view(192, 128)[:, 5].any()
        assert error(first["odd columns"], method, (192, 128), 0).nan_to_num().mean() < bound


@pytest.mark.parametrize("size", [2, 7])
def test_errors_average_out_over_steps(ranks, size):
    first = ranks(size)[0]
    assert error({**first["alike"], "mean": first["repeated"]}, "mean") < error(first["alike"], "int4") / 30


@pytest.mark.parametrize("size", [2, 7])
def test_the_host_reads_nothing_and_scratch_is_no_larger_than_a_chunk(ranks, size):
    reads, largest = ranks(size)[0]["watch"]
    assert reads == 0 and 0.5 < largest < 1.05


def test_with_two_models_all_ranks_step_back_at_the_same_bucket(ranks):
    (method, gradients), (others_method, others) = (found["two models"] for found in ranks(2))
    assert method == others_method != "int4" and torch.equal(gradients, others)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_value_keeps_the_outermost_code_however_its_step_is_rounded(bits):
    top = (2**bits - 1) / 2
    largest = top * (1 + torch.arange(2**14) / 2**14)
    blocks = torch.stack([largest, -largest], 1).repeat(1, codec.BLOCK // 2)
    levels, steps = codec.decode(codec.encode(blocks, bits), bits)
    assert torch.equal(levels, blocks.sign() * top)
    assert (levels * steps / blocks).mean() == pytest.approx(1, abs=1e-4)


def test_decoding_gives_the_same_bits_in_any_order_of_summing_and_in_16_bit_products():
    blocks = torch.randn(50, codec.BLOCK, generator=torch.Generator().manual_seed(0))
    rotation = codec.Rotations(torch.device("cpu")).draw()
    for bits in (4, 8):
        levels = codec.decode(codec.encode(blocks, bits), bits)[0].view(-1, codec.ROTATED)
        assert torch.equal(levels.bfloat16().float(), levels)
        assert torch.equal((levels @ rotation.T).double(), levels.double() @ rotation.T.double())


@pytest.mark.parametrize("size", [*range(1, 34), 52, 64])
def test_each_shard_is_summed_once_over_few_pairs_of_ranks(size):
    found, shards = routes.routes(size), math.prod(routes.ring_sizes(size))
    sums = [[[rank] for _ in range(shards)] for rank in range(size)]
    pairs = set()
    for hops in zip(*(route.hops for route in found), strict=True):
        sent = {
            (rank, hop.send.peer): (hop.send.shards, [list(sums[rank][each]) for each in hop.send.shards])
            for rank, hop in enumerate(hops)
            if hop.send
        }
        pairs |= sent.keys()
        for rank, hop in enumerate(hops):
            if hop.receive:
                which, parts = sent.pop((hop.receive.peer, rank))
                assert which == hop.receive.shards
                for shard, part in zip(which, parts, strict=True):
                    sums[rank][shard] += part
        assert not sent
    owned = {
        route.shard: sorted(sums[rank][route.shard])
        for rank, route in enumerate(found)
        if route.shard is not None
    }
    assert owned == {shard: list(range(size)) for shard in range(shards)}
    assert len(pairs) <= max(routes.MOST_PAIRS, 2 * size)


def test_tiles_cover_a_bucket_exactly_and_never_cost_more_than_sending_it_whole():
    draw = random.Random(0)
    for _ in range(200):
        sizes = (1, 2, 3, 64, 100, 777, 5000)
        shapes = tuple(tuple(draw.choices(sizes, k=draw.randint(0, 2))) for _ in range(draw.randint(1, 5)))
        offset = 0
        for chunk in tiles.chunks(shapes, 4, 2**18):
            assert sum(tile.values for tile in chunk) <= 2**18
            for tile in chunk:
                assert tile.offset == offset and tile.sent_bytes(4) <= 4 * tile.values
                offset += tile.values
        assert offset == sum(map(math.prod, shapes))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_table_has_what_a_transformer_really_sends(bits):
    shapes = ((50257, 768), *[(768,), (768, 2304), (2304,), (768, 768), (768, 3072), (3072, 768)] * 6)
    sent = sum(tile.sent_bytes(bits) for chunk in tiles.chunks(shapes, bits, 2**22) for tile in chunk)
    assert sent / sum(map(math.prod, shapes)) == pytest.approx(SENT_BYTES[f"int{bits}"], rel=0.05)
    assert all(hooks.find(method).__name__ == method for method in SENT_BYTES)
