import pytest
import sympy as sp

from optcontrol.calculus import Jet, boundary_terms, euler_lagrange

t = sp.Symbol("t")
q, w = sp.Function("q")(t), sp.Function("w")(t)


def test_beam_equation_and_its_free_end():
    stiffness, load = sp.symbols("EI f")
    energy = stiffness * q.diff(t, 2) ** 2 / 2 - load * q
    assert euler_lagrange(energy, [q]) == [stiffness * q.diff(t, 4) - load]
    assert boundary_terms(energy, [q]) == [[-stiffness * q.diff(t, 3), stiffness * q.diff(t, 2)]]


def test_central_force_in_polar_coordinates():
    radial, angular = euler_lagrange((q.diff(t) ** 2 + (q * w.diff(t)) ** 2) / 2 + 1 / q, [q, w])
    assert sp.expand(radial + q.diff(t, 2) - q * w.diff(t) ** 2 + 1 / q**2) == 0
    assert sp.expand(angular + (q**2 * w.diff(t)).diff(t)) == 0


@pytest.mark.parametrize("kernel", [sp.S.One, t**3 + 1])
def test_equations_and_boundary_terms_add_up_to_the_first_variation(kernel):
    lagrangian = t * q.diff(t, 3) ** 2 + q * w.diff(t) * q.diff(t, 2) + w.diff(t) ** 2 - q**2 * w
    path = {q: t**6 - 2 * t + 1, w: t**3 + t}
    change = {q: t**4 + 3 * t**2 - t + 2, w: 1 - t**2 + t}
    size = sp.Symbol("s")

    def integral(expression):
        return sp.Poly(sp.cancel(expression), t).integrate().eval(1)

    varied = lagrangian.subs({x: path[x] + size * change[x] for x in path}).doit()
    expected = integral(kernel * varied.diff(size).subs(size, 0))

    equations = euler_lagrange(lagrangian, [q, w], kernel)
    momenta = boundary_terms(lagrangian, [q, w], kernel)
    inside = sum(equation * change[x] for equation, x in zip(equations, path, strict=True))
    ends = sum(
        momentum * change[x].diff(t, k)
        for row, x in zip(momenta, path, strict=True)
        for k, momentum in enumerate(row)
    )
    inside, ends = ((kernel * term).subs(path).doit() for term in (inside, ends))
    assert [len(row) for row in momenta] == [3, 1]
    assert integral(inside) + ends.subs(t, 1) - ends.subs(t, 0) == expected


def test_unevaluated_derivatives_are_evaluated():
    assert euler_lagrange(sp.Derivative(2 * q, t) ** 2 / 2, [q]) == [-4 * q.diff(t, 2)]


def test_coordinates_are_real():
    (equation,) = euler_lagrange(q.diff(t) ** 2 / 2 - sp.Abs(q), [q])
    assert equation == -q.diff(t, 2) - sp.sign(q)


def test_partial_time_derivatives_of_abstract_functions_stay_partial():
    field = sp.Function("A")
    (equation,) = euler_lagrange(q.diff(t) ** 2 / 2 + field(t, q) * q.diff(t), [q])
    x = sp.Symbol("x")
    concrete = equation.subs(field, sp.Lambda((t, x), t**2 * x**3)).doit()
    assert sp.expand(concrete) == -q.diff(t, 2) - 2 * t * q**3
    jet = Jet([q])
    assert jet.to_functions(jet.to_symbols(equation)) == equation


@pytest.mark.parametrize("term", [q, 0, q * q.diff(t), t * q.diff(t)])
def test_a_degenerate_coordinate_is_named(term):
    with pytest.raises(ValueError, match=r"degenerate in q\(t\)"):
        euler_lagrange(term + w.diff(t) ** 2 / 2, [w, q])


@pytest.mark.parametrize(
    ("coordinates", "kernel", "error", "message"),
    [
        ([], 1, ValueError, "at least one"),
        (q, 1, TypeError, "must be a list"),
        ([sp.Symbol("x")], 1, TypeError, "x must be a function of time"),
        ([q, q], 1, ValueError, "twice"),
        ([q, sp.Function("w")(sp.Symbol("s"))], 1, ValueError, "different times"),
        ([q], q, ValueError, "depends on a coordinate"),
        ([q], 0, ValueError, "kernel is zero"),
        ([q], sp.Symbol("t", positive=True), ValueError, "different object"),
    ],
)
def test_bad_arguments_name_their_cause(coordinates, kernel, error, message):
    with pytest.raises(error, match=message):
        euler_lagrange(q.diff(t) ** 2, coordinates, kernel)


def test_a_symbol_named_like_a_coordinate_is_refused():
    with pytest.raises(ValueError, match=r"name of q\(t\)"):
        euler_lagrange(q.diff(t) ** 2 - sp.Symbol("q") ** 2, [q])
