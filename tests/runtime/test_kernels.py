"""The wire format's two codecs: the fused Triton kernels, and the reference in plain torch."""

import math
import random
import shutil
import sysconfig

import pytest
import torch
from gradients import CASES

from rigd.costmodel.methods import SENT_BYTES
from rigd.runtime.collectives import kernelbuild, tiles, wire
from rigd.runtime.collectives.quantize import QuantizedCodec
from support.harness import ROOT, SCRIPTS, environment, run

CPU = torch.device("cpu")
BOUNDS = {4: 0.025, 8: 2e-4}
SMALLEST_SHARED_MEMORY_BYTES = 48 * 2**10


@pytest.fixture(scope="module")
def compared(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("fused")
    done = run("python", SCRIPTS / "fused.py", cwd=folder, env=environment(RIGD_TEST_DEVICE=device))
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "fused.pt", "cpu")


def error(ours, exact):
    return (ours.double() - exact).square().sum() / exact.square().sum()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.xdist_group("kernels")
def test_the_kernels_decode_the_references_bits_and_encode_as_well(compared, device, name, bits):
    found = compared[name, bits]
    mean = found["mean"]
    for way, (fused, by_reference) in found["FusedCodec"].items():
        # The interpreter cuts a bfloat16 off where a card rounds it.
        slack = 2**-7 if (name, device) == ("bfloat16", "cpu") else 0
        torch.testing.assert_close(fused, by_reference, rtol=slack, atol=0, equal_nan=True)
        assert not fused[0, ~mean.isfinite()].isfinite().any()
        if name not in ("inf", "nan"):
            assert not fused[0, found["zero everywhere"]].any()
        if name not in ("inf", "nan", "zeros"):
            reference_error = error(found["QuantizedCodec"][way][0], mean)
            assert 0 < error(fused, mean) < min(BOUNDS[bits], 1.5 * reference_error + slack**2)


@pytest.mark.slow
@pytest.mark.xdist_group("kernels")
def test_the_check_before_a_job_accepts_the_kernels(compared):
    assert compared["problem"] is None


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 86, 89, 120])
def test_the_kernels_compile_for_consumer_cards(tmp_path, architecture):
    done = run(
        "python", SCRIPTS / "fused.py", "compile", architecture, env=environment(TRITON_CACHE_DIR=tmp_path)
    )
    assert done.returncode == 0, done.stderr
    built = [line.split() for line in done.stdout.splitlines()]
    assert {name for name, *_ in built} == {"encode", "reduce", "decode"}
    assert all(int(size) > 0 and int(shared) <= SMALLEST_SHARED_MEMORY_BYTES for _, size, shared in built)


def test_a_bucket_takes_few_launches_at_any_number_of_ranks():
    done = run("python", ROOT / "benchmarks" / "codec_cost.py", "--count")
    counts = {line.split(":")[0]: int(line.split()[-2]) for line in done.stdout.splitlines()}
    assert len(counts) == 12 and all(3 < count <= 16 for count in counts.values()), done.stdout + done.stderr
    assert counts["8 ranks, int4"] == counts["26 ranks, int4"]


@pytest.mark.parametrize(
    ("owner", "name", "answer", "fix"),
    [
        (kernelbuild.importlib.util, "find_spec", None, "pip install triton"),
        (shutil, "which", None, "apt install gcc"),
        (sysconfig, "get_config_var", "/nonexistent", "-dev`"),
    ],
)
def test_a_missing_tool_is_named_with_its_fix(monkeypatch, owner, name, answer, fix):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda _: "gcc")
    monkeypatch.setattr(owner, name, lambda _: answer)
    assert fix in kernelbuild.find_missing_tool()


def test_kernels_that_give_wrong_results_are_not_used(monkeypatch):
    class Miscompiled(QuantizedCodec):
        def decode(self, messages, chunk, values):
            super().decode(messages, chunk, values)
            values[0, 7] *= 1.001

    monkeypatch.setattr(kernelbuild, "find_missing_tool", lambda: None)
    monkeypatch.setattr(kernelbuild, "fused_codec", Miscompiled)
    assert "gave wrong results" in kernelbuild._try(CPU, 4, torch.float32, in_teams=False)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_value_keeps_the_outermost_code_however_its_scale_is_rounded(bits):
    """A row with a zero is not rotated, and the second half of the rows keeps that column from being zero."""
    largest = 1 + torch.arange(2**14) / 2**14
    matrix = torch.stack([largest, -largest], 1).repeat(1, wire.SLAB_COLUMNS // 2)
    matrix[::2, 0] = matrix[1::2, 1] = 0
    codec, values = QuantizedCodec(bits, CPU, seed=0), matrix.view(1, -1)
    (chunk,) = codec.chunks((tuple(matrix.shape),), 1000, 1)
    message, decoded = codec.empty(1, chunk.records), torch.empty_like(values)
    codec.encode(values, chunk, message, 1)
    codec.decode(message, chunk, decoded)
    ratios = (decoded / values).view_as(matrix)[::2, 1]
    assert ratios.min() > 1 - 1 / 256 and ratios.max() < 1 + 1 / 256
    assert ratios.mean() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_decoding_gives_the_same_bits_in_16_bit_products_and_under_autocast(bits):
    codec, values = QuantizedCodec(bits, CPU, seed=0), torch.randn(1, 64 * 128)
    (chunk,) = codec.chunks(((64, 128),), 1000, 1)
    message, decoded = codec.empty(1, chunk.records), [torch.empty_like(values) for _ in range(2)]
    codec.encode(values, chunk, message, 1)
    codec.decode(message, chunk, decoded[0])
    with torch.autocast("cpu", torch.bfloat16):
        codec.encode(values, chunk, again := torch.empty_like(message), 1)
        codec.decode(message, chunk, decoded[1])
    assert torch.equal(again, message) and torch.equal(*decoded)
    levels = torch.arange(2**bits) - (2**bits - 1) / 2
    assert torch.equal(levels.bfloat16().float(), levels)


def test_tiles_cover_each_value_once_and_never_cost_much_more_than_sending_it_whole():
    draw = random.Random(0)
    for _ in range(100):
        sizes = (1, 2, 3, 64, 100, 777, 1500)
        shapes = tuple(tuple(draw.choices(sizes, k=draw.randint(0, 2))) for _ in range(draw.randint(1, 5)))
        covered, records = torch.zeros(sum(map(math.prod, shapes)), dtype=torch.int8), 0
        chunks = tiles.chunks(shapes, 4, most_records := draw.choice((7, 100)), 1, CPU)
        for chunk in chunks:
            assert chunk.records <= most_records
            covered[chunk.exact_offsets] += 1
            for tile in chunk.tiles:
                strides = tile.row_stride, tile.column_stride
                covered.as_strided((tile.rows, tile.columns), strides, tile.offset).add_(1)
            records += chunk.records
        assert (covered == 1).all() and records <= len(covered) / wire.exact_values(4) + len(chunks)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_cost_model_has_what_a_transformer_really_sends(bits):
    shapes = ((50257, 768), *[(768,), (768, 2304), (2304,), (768, 768), (768, 3072), (3072, 768)] * 6)
    records = sum(chunk.records for chunk in tiles.chunks(shapes, bits, 4096, 8, CPU))
    sent_bytes = records * wire.record_bytes(bits) / sum(map(math.prod, shapes))
    assert sent_bytes == pytest.approx(SENT_BYTES[f"int{bits}"], rel=0.02)
