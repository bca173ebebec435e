"""Systems given as Python functions."""

import numpy as np
import pytest
import scipy.sparse
import torch

import optcontrol as oc

both = pytest.mark.parametrize("xp", [np, torch])
each_way = pytest.mark.parametrize(
    ("xp", "backend"), [(np, "llvm"), (np, "numpy"), (torch, "auto")]
)


def test_scipy_style_calls_work():
    solution = oc.solve(lambda t, y, k: [y[1], -k * y[0]], (0, 1), (1, 0), params={"k": 4})
    assert solution.y.dtype == np.float64
    assert solution.y_final == pytest.approx([np.cos(2), -2 * np.sin(2)])
    assert oc.solve(lambda t, y: -y, (0, 1), 1).y_final == pytest.approx(np.exp(-1))


@pytest.mark.parametrize(
    ("xp", "backend", "method"),
    [
        (np, "llvm", "radau5"),
        (np, "numpy", "auto"),
        (np, "numpy", "radau5"),
        (torch, "auto", "auto"),
        (torch, "auto", "rodas4"),
    ],
)
def test_complex_and_tuple_states(xp, backend, method):
    def field(t, y):
        wave, matrix = y
        return 1j * abs(wave) ** 2 * wave, -matrix

    y0 = (xp.asarray(np.array([1 + 1j, 2j])), xp.asarray(np.ones((2, 3))))
    options = {"method": method, "rtol": 1e-7, "t_eval": [0.2, 0.5], "backend": backend}
    wave, matrix = oc.solve(field, (0, 0.5), y0, **options).y
    assert matrix.shape == (2, 2, 3)
    assert np.asarray(wave[-1]) == pytest.approx([(1 + 1j) * np.exp(1j), 2j * np.exp(2j)], abs=1e-5)
    assert np.asarray(matrix[0]) == pytest.approx(np.exp(-0.2))


def test_the_parts_of_a_tuple_keep_their_precision():
    layer = torch.nn.Linear(2, 2).requires_grad_(False)
    y0 = (torch.ones(2), torch.ones(3, dtype=torch.float64))
    _, decayed = end = oc.solve(lambda t, y: (layer(y[0]), -y[1]), (0, 1), y0, rtol=1e-6).y_final
    assert [part.dtype for part in end] == [torch.float32, torch.float64]
    assert decayed.numpy() == pytest.approx(np.exp(-1))


@each_way
def test_batch_dims_give_each_row_its_own_time(xp, backend):
    speeds = xp.asarray(np.array([[1.0, 20.0]]).reshape(1, 2, 1, 1))

    def field(t, y):
        assert t.shape == (1, 2, 1, 1)
        return speeds * xp.cos(speeds * t) + 0 * y

    solution = oc.solve(
        field, (0, 1), xp.zeros((1, 2, 3, 2), dtype=xp.float64), batch_dims=2, backend=backend
    )
    assert solution.stats.steps[0, 1] > solution.stats.steps[0, 0]
    assert np.asarray(solution.y_final[0, :, 0, 0]) == pytest.approx(np.sin([1, 20]), abs=1e-7)


@both
def test_a_field_may_reuse_its_buffer(xp):
    buffer = xp.zeros(2, dtype=xp.float64)

    def field(t, y):
        buffer[0], buffer[1] = y[1], -y[0]
        return buffer

    end = oc.solve(field, (0, 1), xp.asarray(np.array([1.0, 0]))).y_final
    assert np.asarray(end) == pytest.approx([np.cos(1), -np.sin(1)])


@each_way
def test_a_field_may_overwrite_its_argument(xp, backend):
    def field(t, y):
        y *= -1
        return y

    y0 = xp.ones(2, dtype=xp.float64)
    assert np.asarray(oc.solve(field, (0, 1), y0, backend=backend).y_final) == pytest.approx(
        np.exp(-1)
    )
    assert y0.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("field", "error", "message"),
    [
        (lambda t, y: np.ones(3), ValueError, r"\(3,\).*\(2,\)"),
        (lambda t, y: 1.0, ValueError, r"\(\).*\(2,\)"),
        (lambda t, y: None, TypeError, "return"),
        (lambda t, y: 1j * y, TypeError, "complex y0"),
        (lambda t, y: torch.ones(2), TypeError, "y0 as a tensor"),
    ],
)
def test_a_faulty_field_is_named(field, error, message):
    with pytest.raises(error, match=message):
        oc.solve(field, (0, 1), [1, 2])


def test_a_callable_on_tensors_cannot_be_compiled():
    with pytest.raises(ValueError, match="function of numpy arrays"):
        oc.solve(lambda t, y: -y, (0, 1), torch.ones(1), backend="llvm")


def robertson(t, y):
    a, b, c = y
    return [-0.04 * a + 1e4 * b * c, 0.04 * a - 1e4 * b * c - 3e7 * b * b, 3e7 * b * b]


def robertson_jacobian(t, y):
    _, b, c = y
    return [[-0.04, 1e4 * c, 1e4 * b], [0.04, -1e4 * c - 6e7 * b, -1e4 * b], [0, 6e7 * b, 0]]


@pytest.mark.parametrize(
    ("method", "xp", "jacobian", "backend"),
    [
        ("auto", np, None, "llvm"),
        ("rodas4", np, robertson_jacobian, "llvm"),
        ("rodas4", np, None, "numpy"),
        ("auto", np, robertson_jacobian, "numpy"),
        ("auto", torch, None, "auto"),
    ],
)
def test_robertson_with_each_source_of_jacobians(method, xp, jacobian, backend):
    y0 = xp.asarray(np.array([1.0, 0, 0]))
    options = {"method": method, "jacobian": jacobian, "rtol": 1e-5, "atol": 1e-14}
    solution = oc.solve(robertson, (0, 1e11), y0, backend=backend, **options)
    assert float(solution.y_final[0]) == pytest.approx(2.083340149701255e-08, rel=1e-3)
    assert solution.stats.steps < 1000


def test_a_jacobian_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"\(2, 2\).*\(3, 3\)"):
        oc.solve(robertson, (0, 1), [1, 0, 0], method="radau5", jacobian=lambda t, y: np.eye(2))


def test_a_sparse_jacobian_solves_the_heat_equation(traced_or_eager):
    n = 5000
    laplacian = (
        scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) * (n + 1) ** 2
    )
    mode = np.sin(np.pi * np.arange(1, n + 1) / (n + 1))
    options = {"method": "radau5", "rtol": 1e-6, "jacobian": lambda t, y: laplacian}
    solution = oc.solve(
        lambda t, y: laplacian @ y, (0, 0.1), mode, backend=traced_or_eager, **options
    )
    assert solution.y_final == pytest.approx(mode * np.exp(-0.1 * np.pi**2), abs=1e-6)


@pytest.mark.parametrize(("xp", "size"), [(torch, 2000), (np, 2000)])
@pytest.mark.parametrize("method", ["backward_euler", "rodas4", "gauss4"])
def test_large_states_are_solved_matrix_free(xp, size, method):
    def field(t, y):
        return 20 * (xp.roll(y, 1) - 2 * y + xp.roll(y, -1)) - y**3

    small = xp.asarray(np.random.default_rng(0).normal(size=10))
    large = xp.tile(small, (size // 10,))
    dense, free = (oc.step(field, 0, y, 0.1, method=method) for y in (small, large))
    assert np.asarray(free[-10:]) == pytest.approx(np.asarray(dense), abs=1e-6)


def test_an_unchecked_step_never_reads_the_device():
    y = (torch.ones(2, 3, device="meta"), torch.ones(4, device="meta"))
    system = oc.Semilinear(-50, lambda t, y: (y[0] * t, y[1].sin()))
    for method in ("imex_euler", "exponential_euler", "rk4", "dop853"):
        first, second = oc.step(system, 0.0, y, 0.1, method=method, check=False)
        assert (first.shape, second.device.type) == ((2, 3), "meta")


@pytest.mark.parametrize(("method", "calls"), [("imex_euler", 1), ("rk4", 4), ("dopri5", 6)])
def test_a_single_step_makes_no_needless_calls(method, calls):
    seen = []
    oc.step(
        oc.Semilinear(-1, lambda t, y: seen.append(t) or y), 0, torch.ones(2), 0.1, method=method
    )
    assert len(seen) == calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("method", ["verlet", "gauss4", "variational"])
def test_a_hamiltonian_from_a_torch_callable(mode, method):
    import sympy as sp

    q, p = sp.symbols("q p")
    options = {"method": method, "dt": 0.25}
    expected = oc.solve(oc.Hamiltonian(p**2 / 2 - sp.cos(q), [q], [p]), (0, 1), [1, 0], **options).y
    system = oc.Hamiltonian(lambda q, p: (p**2 / 2 - q.cos()).sum(-1))
    with mode():
        y0 = torch.tensor([1.0, 0], dtype=torch.float64)
        solution = oc.solve(system, (0, 1), y0, **options)
        pair = oc.solve(system, (0, 1), (y0[:1], y0[1:]), **options)
    assert not solution.y.requires_grad
    assert solution.y.numpy() == pytest.approx(expected, abs=1e-12)
    assert torch.cat(pair.y, -1).numpy() == pytest.approx(expected, abs=1e-12)
    assert system.energy(pair).numpy() == pytest.approx(-np.cos(1), abs=0.05)


def test_splitting_refuses_a_non_separable_callable():
    system = oc.Hamiltonian(lambda q, p: ((1 + q**2) * p**2).sum())
    with pytest.raises(ValueError, match="gauss4"):
        oc.step(system, 0, torch.zeros(4), 0.1, method="verlet")


@pytest.mark.parametrize("method", ["symplectic_euler", "verlet", "yoshida4"])
def test_splitting_refuses_a_callable_that_stops_being_separable(method):
    def H(t, q, p):
        return (p**2 * (1 + (q - 0.6).relu() ** 2 + q * (t - 1).relu()) / 2).sum(-1)

    system, options = oc.Hamiltonian(H, time=True), {"method": method, "dt": 0.25}
    before = oc.solve(system, (0, 0.5), torch.tensor([0.0, 1]), **options)
    assert before.y_final[0] == pytest.approx(0.5)
    for speed, end in ((1.0, 1), (0.1, 1.5)):
        with pytest.raises(ValueError, match="gauss4"):
            oc.solve(system, (0, end), torch.tensor([0, speed]), **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["auto", "rodas4", "radau5"])
def test_the_gpu_agrees_with_the_cpu(method):
    def solve(device):
        y0 = torch.linspace(0.5, 2, 8, dtype=torch.float64, device=device).reshape(4, 2)
        options = {"method": method, "batch_dims": 1, "t_eval": [0.3, 1], "dense": True}
        solution = oc.solve(lambda t, y: t.cos() - y**3, (0, 1), y0.requires_grad_(), **options)
        return torch.autograd.grad(solution.y.sum() + solution(0.5).sum(), y0)[0].cpu()

    torch.testing.assert_close(solve("cuda"), solve("cpu"))


@pytest.mark.parametrize("method", ["backward_euler", "rodas4"])
@pytest.mark.parametrize("given", [False, True])
def test_diffusion_too_stiff_for_gmres(method, given):
    n = 700
    laplacian = scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) * n**2
    y0 = torch.linspace(0, 1, n, dtype=torch.float64)

    def field(t, y):
        padded = torch.nn.functional.pad(y, (1, 1))
        return (padded[2:] - 2 * y + padded[:-2]) * n**2

    options = {"method": method, "jacobian": lambda t, y: laplacian}
    expected = oc.step(lambda t, y: laplacian @ y, 0, y0.numpy(), 0.05, **options)
    y = oc.step(field, 0, y0, 0.05, **(options if given else {"method": method}))
    assert y.numpy() == pytest.approx(expected, abs=1e-8)


def test_an_event_may_overwrite_its_argument(traced_or_eager):
    def half(t, y):
        y -= 0.5
        return y[0]

    solution = oc.solve(lambda t, y: -y, (0, 1), [1], events=half, backend=traced_or_eager)
    assert (solution.t_events[0][0], solution.y_final[0]) == pytest.approx((np.log(2), np.exp(-1)))
