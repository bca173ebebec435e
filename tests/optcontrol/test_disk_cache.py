"""Kernels on disk: reused when they may be, never when stale or damaged."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sympy as sp

import optcontrol as oc
from optcontrol.backends.llvm import disk_cache, host
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.graph.nodes import inputs
from optcontrol.graph.program import Program
from optcontrol.steppers.implicit import Radau5
from optcontrol.steppers.registry import STEPPERS
from optcontrol.steppers.tableau import Coupling

x, y, k, t = sp.symbols("x y k t")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

SCRIPT = """
import sympy as sp, optcontrol as oc
from optcontrol.backends.llvm import host

compiled, compile = [], host._compile
host._compile = lambda *given: compiled.append(1) or compile(*given)

class Euler(oc.Stepper):
    traits = oc.Traits(order=1)
    def step(self, f, t, y, dt):
        return y + dt * f(t, y)

x, y, a, b, u, t = sp.symbols("x y a b u t")
pulses = sp.exp(-a * t) + sp.exp(-b * t) + sp.exp(-x**2) + sp.tanh(y) + sp.Abs(y - x)
system = oc.ODE({x: u * y + pulses, y: -sp.besselj(1, x)}, time=t)
params = {a: 1, b: 2, u: oc.Signal([0, 1], [1, 2])}
for options in ({"events": x - y}, {"method": Euler(), "dt": 0.1}):
    print(*oc.solve(system, (0, 1), [1, 0], params=params, **options).y_final)
print(len(compiled))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTCONTROL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    calls, original = [], host._compile
    monkeypatch.setattr(host, "_compile", lambda *given: calls.append(1) or original(*given))
    return calls


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def times(factor):
    """Compile or load the function that multiplies by it, and check what that computes."""
    (u,) = inputs(1)
    assert NativeFunction(Program([factor * u]), 1, 1)([3.0]) == 3 * factor


def test_a_second_process_compiles_nothing(monkeypatch, capsys):
    monkeypatch.setattr(host, "_compile", host._compile)  # which the script replaces
    exec(SCRIPT, {"__name__": "__main__"})
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    first, second = capsys.readouterr().out.splitlines(), output.splitlines()
    assert (first.pop(), second.pop()) == ("2", "0")
    assert first == second


def test_an_empty_setting_turns_it_off(monkeypatch, compiled, tmp_path):
    monkeypatch.setenv("OPTCONTROL_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    times(2), times(2)
    assert len(compiled) == 2
    assert not entries(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda own, other: b"", id="empty"),
        pytest.param(lambda own, other: own[: len(own) // 2], id="truncated"),
        pytest.param(lambda own, other: own + b"\0", id="extended"),
        pytest.param(
            lambda own, other: own[:-99] + bytes([own[-99] ^ 1]) + own[-98:], id="flipped"
        ),
        pytest.param(lambda own, other: other, id="swapped"),
    ],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, compiled, damage):
    times(2), times(5)
    paths = entries(folder)
    contents = [path.read_bytes() for path in paths]
    for path, own, other in zip(paths, contents, contents[::-1], strict=True):
        path.write_bytes(damage(own, other))
    for _ in range(2):
        times(2), times(5)
    assert len(compiled) == 4


def test_a_read_only_cache_is_still_read(folder, compiled, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    times(2)
    for name in ("utime", "mkdir", "open"):  # modes would not stop an administrator
        monkeypatch.setattr(os, name, refuse)
    times(2), times(5), times(5)
    assert len(compiled) == 3
    assert len(entries(folder)) == 1


def test_things_in_the_way_only_cost_a_compile(folder, compiled, monkeypatch):
    times(2)
    (path,) = entries(folder)
    path.unlink()
    path.mkdir()
    times(2)
    assert not entries(folder)
    (folder / "file").touch()
    monkeypatch.setenv("OPTCONTROL_CACHE_DIR", str(folder / "file"))
    times(2)
    assert len(compiled) == 3


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 64_000)
    disk_cache.write("in use", b"kept")
    for n in range(150):
        for path in entries(folder):  # time passes, however coarse the clock is
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert disk_cache.read("in use") == b"kept"
        disk_cache.write(str(n), bytes(900))
    disk_cache.write("too large", bytes(64_000))
    assert 32_000 < sum(path.stat().st_size for path in entries(folder)) <= 64_000
    assert disk_cache.read("149") == bytes(900)


def in_children(*targets):
    children = [multiprocessing.get_context("fork").Process(target=f, daemon=True) for f in targets]
    for child in children:
        child.start()
    for child in children:
        child.join(30)
    return [child.exitcode for child in children]


@forks
def test_many_processes_at_once(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 160_000)

    def work():
        for n in np.random.default_rng(os.getpid()).integers(100, size=150).tolist():
            content = bytes([n]) * 3000
            assert disk_cache.read(str(n)) in (None, content)
            disk_cache.write(str(n), content)
            if n < 10:
                times(2 + n % 3)

    assert in_children(*[work] * 3) == [0] * 3
    assert all(len(path.name) == 64 for path in entries(folder))


@forks
def test_a_fork_while_another_thread_compiles(monkeypatch):
    started, finish, original = threading.Event(), threading.Event(), host._compile

    def slowly(*given):
        started.set()
        finish.wait()
        return original(*given)

    monkeypatch.setattr(host, "_compile", slowly)
    thread = threading.Thread(target=times, args=(2,))
    thread.start()
    started.wait()
    threading.Timer(0.1, finish.set).start()
    assert in_children(lambda: times(5)) == [0]
    thread.join()


@forks
def test_a_fork_while_another_thread_computes_a_cached_property(monkeypatch):
    started, finish, original = threading.Event(), threading.Event(), Coupling.of

    def slowly(a):
        if threading.current_thread() is thread:
            started.set()
            finish.wait()
        return original(a)

    def solve():
        oc.solve(lambda t, y: -y, (0, 1), 1.0, method=Radau5(), backend="numpy")

    monkeypatch.setattr(Coupling, "of", slowly)
    thread = threading.Thread(target=solve)
    thread.start()
    started.wait()
    codes = in_children(solve)
    finish.set()
    thread.join()
    assert codes == [0]


def test_unused_code_is_freed_only_while_no_fork_can_happen():
    (u,) = inputs(1)
    engine = NativeFunction(Program([7 * u]), 1, 1)._code._engine
    gc.collect()
    assert not engine.closed
    times(2)
    assert engine.closed


def test_other_sources_or_libraries_get_other_kernels(compiled, monkeypatch):
    monkeypatch.setattr(host, "_toolchain", host._toolchain.__wrapped__)
    times(2), times(2)
    monkeypatch.setattr(host.llvmlite, "__version__", "0")
    times(2)
    stamps = [
        (path, size + path.endswith("loop.py"), time)
        for path, size, time in host._stamps(Path(oc.__file__).parent)
    ]
    monkeypatch.setattr(host, "_stamps", lambda folder: stamps)
    times(2)
    assert len(compiled) == 3


def check_from_disk(rates, **options):
    """No kernel is in memory, so one comes from the disk or is compiled."""
    system = oc.ODE(rates, time=t)
    system.equations.graph.cache.clear()
    options = {"method": "euler", "dt": 0.25, "t_eval": [0.1, 1], "params": {k: 2}} | options
    native, eager = (oc.solve(system, (0, 1), [1], backend=b, **options) for b in ("llvm", "numpy"))
    np.testing.assert_allclose(native.y, eager.y, rtol=1e-12)
    return tuple(native.y.ravel())


def test_a_changed_formula_or_plan_is_never_stale(compiled):
    found = {
        check_from_disk({x: -k * x}),
        check_from_disk({x: -k * x + 1e-9}),
        check_from_disk({x: -k * t}),
        check_from_disk({x: -k * x}, t_eval=None),
        check_from_disk({x: -k * x}, events=oc.Event(x - 0.9, terminal=True, direction=1)),
    }
    assert (len(found), len(compiled)) == (5, 5)
    check_from_disk({x: -k * x}, events=oc.Event(x - 0.9, terminal=True, direction=-1))
    check_from_disk({y: -k * y}, params={k: 3})  # names and values are no part of a kernel
    assert len(compiled) == 6


def test_a_changed_tableau_is_never_stale():
    tableaus = [oc.RungeKutta([[], [c]], [1 - 0.5 / c, 0.5 / c]) for c in (0.5, 1)]
    dopri5 = STEPPERS["dopri5"]
    methods = [*tableaus, replace(dopri5), replace(dopri5, interpolation=None)]
    assert len({check_from_disk({x: -k * x**2}, method=method) for method in methods}) == 4


def test_a_changed_stepper_is_never_stale(compiled):
    class Damped(oc.Stepper):
        traits = oc.Traits(order=1)

        def step(self, f, t, y, dt):
            return y + dt * f(t, y) / (1 + damping * dt)

    found = []
    for damping in (1.0, 2.0, 1.0):  # noqa: B007
        found.append(check_from_disk({x: -k * x}, method=Damped()))
    assert found[0] == found[2] != found[1]
    assert len(compiled) == 2
