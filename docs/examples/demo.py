"""A tour of the three packages. Usage: python demo.py [FOLDER FOR THE PICTURES] [FRAMES]"""

import sys
import time
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import sympy as sp
from tqdm import tqdm

import learning_laws as ll
import optcontrol as oc
import optical_flow as of


def derive_laws():
    theta, alpha1, alpha2, gamma = sp.symbols("theta alpha1 alpha2 gamma", positive=True)
    epsilon, rho, nu = sp.symbols("epsilon rho nu", positive=True)
    growing = ll.growing_action(theta=theta, alpha1=alpha1, alpha2=alpha2, gamma=gamma).law()
    decaying = ll.decaying_action(epsilon=epsilon, rho=rho, nu=nu).law()
    for title, law in [
        ("Kernel exp(θt)", growing),
        ("Its limit as θ → ∞", growing.limit(theta, sp.oo)),
        ("Kernel exp(−t/ε)", decaying),
        ("Its limit as ε → 0", decaying.limit(epsilon, 0)),
    ]:
        print(f"{title}:\n{law}\n")


def compare(methods, *arguments, **options):
    """Solve with each method, and time it once it is compiled."""
    for method in methods:
        oc.solve(*arguments, method=method, **options)
        started = time.perf_counter()
        solution = oc.solve(*arguments, method=method, **options)
        milliseconds = 1e3 * (time.perf_counter() - started)
        steps, end = np.mean(solution.stats.steps), solution.y_final.flat[0]
        print(f"  {method:8}{steps:6.0f} steps {milliseconds:7.2f} ms   first component {end:.8f}")
    return solution


def swap_integrators(path):
    a, b, c, x, v, mu = sp.symbols("a b c x v mu")
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")

    print("Robertson's stiff reaction, to t = 10⁶")
    slow, fast, back = 0.04 * a, 3e7 * b**2, 1e4 * b * c
    reaction = oc.ODE({a: back - slow, b: slow - back - fast, c: fast})
    times = np.logspace(-5, 6, 200)
    solution = compare(["rodas4", "radau5", "auto"], reaction, (0, 1e6), [1, 0, 0], t_eval=times)
    solution.plot(a, 10_000 * b, c, ax=left).set(xscale="log")
    left.set_title("Robertson's reaction")

    print("4,096 Van der Pol oscillators, to t = 20")
    random = np.random.default_rng(0)
    y0, damping = random.uniform(-2, 2, (4096, 2)), random.uniform(0.5, 5, 4096)
    oscillator = oc.ODE({x: v, v: mu * (1 - x**2) * v - x})
    solution = compare(["tsit5", "dop853", "rodas4"], oscillator, (0, 20), y0, params={mu: damping})
    figure.colorbar(right.scatter(*solution.y_final.T, c=damping, s=4), label="μ")
    right.set(title="4,096 Van der Pol oscillators at t = 20", xlabel="$x$", ylabel="$v$")
    figure.savefig(path, dpi=90)


def learn_by_hamiltons_equations():
    learner = of.PaperLearner(config=of.PaperConfig.recommended())
    before = of.frozen_errors(learner, "small")
    for frame in of.tile_stream("small"):
        learner.step(frame.image)
    print("\nThe paper's case study, from random weights and with no true flow")
    print(f"  {'frozen, on a new texture':26}{'before':>16}{'after three laps':>20}")
    for motion, after in of.frozen_errors(learner, "small").items():
        if motion != "still":
            first, last = (
                f"{x.angle:.1f}° {x.endpoint_error:.2f} px" for x in (before[motion], after)
            )
            print(f"  {motion:26}{first:>16}{last:>20}")


def learn_flow(path, frames):
    steps = {
        "untrained": partial(of.FlowLearner(pretrained=False).step, learn=False),
        "learning from scratch": of.FlowLearner(pretrained=False).step,
        "from the shipped weights": of.FlowLearner().step,
    }
    stream, errors = of.layered_stream(frames=frames, color=True), []
    for frame in tqdm(stream, "Learning flow", frames, leave=False):
        flows = [step(frame.image) for step in steps.values()]
        if flows[0] is not None:
            errors.append([of.endpoint_error(flow, frame.flow, frame.valid) for flow in flows])
    print("\nOptical flow error, in pixels")
    for name, error in zip(steps, np.mean(errors[frames // 2 :], axis=0), strict=True):
        print(f"  {name:26}{error:.3f}")

    figure, axes = plt.subplots(1, 4, figsize=(12, 3), layout="constrained")
    speed = np.hypot(*np.moveaxis(frame.flow, -1, 0)).max()
    pictures = {
        "Last frame": frame.image,
        "True flow": of.flow_to_color(frame.flow, speed, key=True),
        "Learned flow": of.flow_to_color(flows[-1], speed, key=True),
    }
    for ax, (title, picture) in zip(axes, pictures.items(), strict=False):
        ax.imshow(picture)
        ax.set(title=title, xticks=[], yticks=[])
    axes[3].plot(errors, label=list(steps))
    axes[3].set(title="Error in pixels", xlabel="frame", ylim=(0, None))
    axes[3].legend(fontsize="small")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo")
    folder.mkdir(parents=True, exist_ok=True)
    derive_laws()
    swap_integrators(folder / "integrators.png")
    learn_by_hamiltons_equations()
    learn_flow(folder / "flow.png", int(sys.argv[2]) if len(sys.argv) > 2 else 160)
    print(f"The pictures are {folder / 'integrators.png'} and {folder / 'flow.png'}")
