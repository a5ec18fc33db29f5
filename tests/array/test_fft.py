import re
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from array_cases import MESHES, assert_equal, draw_array, draw_placing, draw_shape, numbered, pick

import rankmesh as rm
import rankmesh.array as ra
from rankmesh.array.fft import four_step, transposes

pytestmark = pytest.mark.by_default_on("shm")

ALONG_ONE = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
ALONG_SEVERAL = [f"{kind}{end}" for kind in ALONG_ONE[:4] for end in "n2"]
DTYPES = ["float64", "complex128", "float32", "complex64", "int16", "bool", "longdouble"]


def over_for(comm):
    return comm.mesh(**MESHES[comm.size]) if comm.size in MESHES else comm


def compare(name, a, x, options, context):
    """The same values or the same kind of error, by `ra` and by NumPy's dispatch in turn."""
    function = getattr(pick(np.random.default_rng(context), [ra.fft, np.fft]), name)
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = getattr(np.fft, name)(x, **options)
    except (TypeError, ValueError, IndexError):
        with pytest.raises((TypeError, ValueError)):
            function(a, **options)
        return
    if not x.size:  # All is padding, but NumPy's irfft and hfft read memory that nobody has set.
        expected = np.zeros_like(expected)
    result = function(a, **options)
    assert_equal(result, expected, f"{context} {name} {a} {options}", rounding=True)
    assert not np.shares_memory(result.local, a.local)
    assert_equal(a, x, context)


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("is_large", [False, True])
def test_transforms_equal_numpys(comm, thinning, is_large):
    """With lowered limits, small arrays take the ways of large ones."""
    over = over_for(comm)
    small, slab = (0, 256) if is_large else (transposes.SMALL, 2**23)
    with (
        mock.patch.object(transposes, "SMALL", small),
        mock.patch("rankmesh.array.exchange.SLAB_BYTES", slab),
    ):
        for seed in range(168 if thinning == 1 else 28):
            rng = np.random.default_rng([seed, is_large])
            name = (ALONG_ONE + ALONG_SEVERAL)[seed % 14]
            a, x = draw_array(rng, over, draw_shape(rng), pick(rng, DTYPES))
            options = {"norm": pick(rng, [None, "backward", "ortho", "forward"])}
            if name in ALONG_ONE:
                options["axis"] = int(rng.integers(-x.ndim, x.ndim))
                options["n"] = pick(rng, [None, None, 1, 4, 7, 16])
            elif rng.random() < 0.7:
                axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist()
                options["axes"] = axes + axes[:1] * (rng.random() < 0.2)
                lengths = [int(pick(rng, [-1, 2, 5, 9])) for _ in options["axes"]]
                options["s"] = pick(rng, [None, lengths])
            compare(name, a, x, options, seed)


@pytest.mark.ranks(3, 4)
def test_a_long_axis_stays_cut(comm, thinning):
    over = over_for(comm)
    lengths = [2**15, 17_000, 16_411, 2 * 16_411, 3**10, 131 * 137]  # 16,411 is prime.
    for seed in range(36 if thinning == 1 else 6):
        rng = np.random.default_rng(seed)
        name, n = ALONG_ONE[(seed + comm.size) % 6], lengths[(seed + seed // 6) % 6]
        shape, axis = pick(rng, [((n,), 0), ((n,), 0), ((1, n), 1), ((n, 1), 0)])
        x = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        dtype = np.dtype(pick(rng, ["c16", "c16", "c8", "G"]))
        x = x.astype(dtype).real if name in ("rfft", "ihfft") else x.astype(dtype)
        step = pick(rng, [1, -1])
        a = ra.shard(x, over=over, split=axis)[::step]
        options = {"axis": axis, "n": pick(rng, [None, None, n + 1, n - 2])}
        options["norm"] = pick(rng, [None, "ortho", "forward"])
        with mock.patch.object(transposes, "whole_on", None):
            compare(name, a, x[::step], options, seed)
        result = getattr(ra.fft, name)(a, **options)
        assert result.local.size <= -(-result.size // comm.size)


@pytest.mark.ranks(3)
def test_padding_spreads_a_short_view(comm):
    x = numbered((9, 4))
    a = ra.shard(x, over=comm)
    for compute in (
        lambda a: np.fft.fft(a[0], 3**9),
        lambda a: np.fft.irfft(a[:1, 0], 2 * 3**9),
        lambda a: np.fft.rfft2(a[:2], (150, 154)),
    ):
        assert_equal(result := compute(a), compute(x), rounding=True)
        assert result.local.size * 3 == result.size


def test_squares_beyond_64_bits():
    n = 2**44 + 7
    index = np.random.default_rng(0).integers(0, 2 * n, 1000)
    assert four_step._square_mod(index, 2 * n).tolist() == [i * i % (2 * n) for i in index.tolist()]


@pytest.mark.ranks(4)
def test_slabs_and_pencils_take_one_transpose_each_way(comm):
    x = numbered((8, 12, 14))
    mesh = comm.mesh(y=2, x=2)
    for placing in ({"over": comm}, {"over": mesh, "split": {"y": 0, "x": 1}}):
        with mock.patch.object(transposes, "move", wraps=transposes.move) as move:
            spectrum = ra.fft.rfftn(ra.shard(x, **placing))
            assert move.call_count == 1
            back = ra.fft.irfftn(spectrum)
            assert move.call_count == 2
        assert spectrum.local.size * 4 == spectrum.size
        assert back.local.size * 4 == back.size
        assert_equal(back, x, rounding=True)
    assert ra.fft.ifftn(ra.fft.fftn(ra.shard(x, over=comm))).split == 0
    assert (
        ra.fft.fft(ra.shard(x, over=comm, sizes=[1, 0, 7, 0])).local.shape[0]
        == [1, 0, 7, 0][comm.rank]
    )


@pytest.mark.ranks(1, 3, 4)
def test_frequencies_and_shifts(comm, thinning):
    over = over_for(comm)
    for seed in range(24 // thinning):
        rng = np.random.default_rng(seed)
        n, d = int(rng.integers(1, 12)), pick(rng, [1.0, 0.1, 3])
        for name in ("fftfreq", "rfftfreq"):
            expected = getattr(np.fft, name)(n, d)
            placing = draw_placing(rng, over, expected.shape)
            assert_equal(getattr(ra.fft, name)(n, d=d, **placing), expected, seed)
        a, x = draw_array(rng, over, draw_shape(rng))
        axes = pick(rng, [None, 0, -1, (0, -1)])
        first, second = (ra.fft, np.fft)[:: 1 - seed % 2 * 2]
        assert_equal(first.fftshift(a, axes=axes), np.fft.fftshift(x, axes), seed)
        assert_equal(second.ifftshift(a, axes), np.fft.ifftshift(x, axes), seed)
    single = ra.fft.fftfreq(5, dtype=np.float32, device=a.device)
    assert (single.dtype, single.over) == (np.float32, over)


@pytest.mark.ranks(3)
def test_out_plain_arrays_and_values_that_are_not_finite(comm):
    x = numbered((6, 5))
    a, out = ra.shard(x, over=comm, ghost=1), ra.zeros((6, 5), complex, over=comm)
    assert_equal(np.fft.fft2(a=a), np.fft.fft2(x), rounding=True)
    assert np.fft.fft2(a, out=out) is out
    assert_equal(out, np.fft.fft2(x), rounding=True)
    assert_equal(np.fft.ifft2(out, out=out), x.astype(complex), rounding=True)
    assert_equal(ra.fft.fftn(a, axes=()), np.fft.fftn(x, axes=()))
    assert_equal(ra.fft.rfft(x), np.fft.rfft(x), rounding=True)
    line = ra.zeros(16_411, over=comm)
    line[5] = np.inf
    with np.errstate(all="raise"):
        assert not np.isfinite(ra.fft.fft(line)).any()


@pytest.mark.ranks(3)
def test_bad_calls(comm):
    a = ra.ones((4, 6), over=comm)
    for error, text, call in [
        (ValueError, "at least 1 point", lambda: ra.fft.fft(a, n=0)),
        (ValueError, "at least 1 point", lambda: ra.fft.fft(a, n=-1)),
        (ValueError, "at least 1 point", lambda: ra.fft.irfft(a[:, :1])),
        (TypeError, "must be an integer", lambda: ra.fft.fft(a, n=2.5)),
        (ValueError, "out of bounds", lambda: ra.fft.fft(a, axis=2)),
        (ValueError, "norm", lambda: ra.fft.fftn(a, norm="both")),
        (ValueError, "1 lengths, and there are 2 axes", lambda: ra.fft.fft2(a, s=[3])),
        (ValueError, "at least one axis", lambda: ra.fft.rfftn(a, axes=())),
        (TypeError, "rfft", lambda: ra.fft.rfft(a + 1j)),
        (TypeError, "cannot cast", lambda: np.fft.fft(a, out=a)),
        (ValueError, "out has shape", lambda: np.fft.rfft(a, out=a)),
        (ValueError, "at least 1", lambda: ra.fft.fftfreq(0, over=comm)),
        (ValueError, "floating-point", lambda: ra.fft.fftfreq(4, dtype=int, over=comm)),
        (rm.MismatchError, r"n=\[5\]", lambda: ra.fft.fft(a, n=4 + comm.rank)),
        (rm.MismatchError, "ortho", lambda: ra.fft.fft(a, norm="ortho" if comm.rank else None)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert_equal(ra.fft.fft(a), np.fft.fft(np.ones((4, 6))))


def blocks_at_the_peak(comm, shape):
    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    ra.fft.fft(ra.ones(20_000))
    a = ra.ones(shape, complex)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    assert ra.fft.fftn(a)[(0,) * len(shape)].item() == pytest.approx(a.size)
    return (resident("VmHWM") - before) / a.local.nbytes


@pytest.mark.exhaustive
@pytest.mark.measures_memory
@pytest.mark.parametrize(
    ("shape", "most"), [((256, 256, 256), 1.5), ((2**24,), 2.5), ((8_388_617,), 7)]
)
def test_memory_is_a_few_blocks(shape, most):
    print(peak := max(rm.launch(blocks_at_the_peak, 4, args=[shape])))
    assert peak < most
