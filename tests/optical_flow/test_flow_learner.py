import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import optical_flow as of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def images(velocity=(2.0, -1.0), frames=2, size=(64, 48), **settings):
    return [f.image for f in of.translation_stream(velocity, frames=frames, size=size, **settings)]


def last_flow(frames, learner=None, **options):
    learner = learner or of.FlowLearner("cpu")
    return [learner.step(image, **options) for image in frames][-1]


def error(flow, velocity=(2.0, -1.0)):
    return of.endpoint_error(flow, np.broadcast_to(velocity, flow.shape))


def weights(learner):
    return torch.cat([p.detach().flatten() for p in learner.model.parameters()])


@pytest.mark.parametrize("velocity", [(0.3, 0.0), (0.0, 1.5), (-4.2, 2.7), (11.0, -6.0)])
def test_a_fresh_learner_finds_a_translation(velocity):
    first, second = of.translation_stream(velocity, frames=2, size=(160, 112))
    learner = of.FlowLearner("cpu")
    assert learner.step(first.image) is None
    flow = learner.step(second.image)
    assert (flow.shape, flow.dtype) == ((112, 160, 2), np.float32)
    assert of.endpoint_error(flow, second.flow, second.valid) < 0.1


def test_flow_lies_on_the_previous_frame_s_grid():
    background, patch = images(size=(96, 96))[0], images(size=(32, 32), seed=1)[0]
    first, second = background.copy(), background.copy()
    first[32:64, 24:56], second[32:64, 30:62] = patch, patch
    u = last_flow([first, second])[40:56, :, 0].mean(axis=0)
    assert np.flatnonzero(u > 3).mean() == pytest.approx(39.5, abs=2.5)


def mean_error(learner, frames, **options):
    learner.reset_state()
    flows = [learner.step(frame.image, **options) for frame in frames]
    pairs = zip(flows[1:], frames[1:], strict=True)
    return np.mean([of.endpoint_error(flow, frame.flow, frame.valid) for flow, frame in pairs])


def test_the_shipped_weights_beat_untrained_ones():
    frames = list(of.layered_stream(frames=6, color=True, seed=21))
    shipped, untrained = (
        mean_error(of.FlowLearner("cpu", pretrained=pretrained), frames, learn=False)
        for pretrained in (True, False)
    )
    assert shipped < 0.7 * untrained


@pytest.mark.parametrize("shift", [(100, 0), (-70, 72)])
def test_a_whole_frame_may_move_a_hundred_pixels(shift):
    scene = next(of.layered_stream(size=(480, 480), objects=30, seed=3)).image
    (u, v), learner = shift, of.FlowLearner("cpu")
    flow = last_flow([scene[110:366, 110:366], scene[110 - v :, 110 - u :][:256, :256]], learner)
    y, x = np.indices((256, 256))
    stays = (np.minimum(x + u, y + v) >= 0) & (np.maximum(x + u, y + v) < 256)
    assert error(flow[stays][None], shift) < 0.5
    assert (learner.occlusion != stays).mean() > 0.95


def test_an_object_may_move_a_hundred_pixels_over_a_still_background():
    background, patch = images(size=(256, 200))[0], images(size=(72, 72), seed=1)[0]
    first, second = background.copy(), background.copy()
    first[60:132, 30:102], second[60:132, 130:202] = patch, patch
    flow = last_flow([first, second])
    assert np.median(flow[60:132, 30:102], axis=(0, 1)) == pytest.approx([100, 0], abs=0.3)
    assert np.median(np.abs(flow)) < 0.1


@pytest.mark.parametrize("period", [18, 26, 30, 33])
def test_a_chessboard_does_not_jump_by_its_squares(period):
    y, x = np.indices((240, 320))

    def board(u, v):
        across, down = (np.tanh(4 * np.sin(2 * np.pi * s / period)) for s in (x - u, y - v))
        cover = np.clip(110 - abs(x - u - 160), 0, 1) * np.clip(85 - abs(y - v - 120), 0, 1)
        return images(size=(320, 240))[0] / 255 * (1 - cover) + cover * (2 + across * down) / 4

    assert error(last_flow([board(0, 0), board(1.3, -0.7)])[40:200, 55:265], (1.3, -0.7)) < 0.8


def test_covered_pixels_are_marked():
    learner, found, true = of.FlowLearner("cpu"), [], []
    assert learner.occlusion is None
    for frame in of.layered_stream(frames=5, speed=6.0, color=True, seed=2):
        if learner.step(frame.image, learn=False) is not None:
            found.append(learner.occlusion[frame.valid])
            true.append(frame.occluded[frame.valid])
    found, true = np.concatenate(found), np.concatenate(true)
    assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.6


@pytest.mark.parametrize(
    "relight",
    [
        lambda image: image * 0.3,
        lambda image: image * 0.92,
        lambda image: image + 0.15,
        lambda image: image * np.linspace(0.6, 1.2, image.shape[1]),
    ],
)
def test_a_change_of_light_is_not_motion(relight):
    first, second = (image / 255 for image in images(size=(96, 96)))
    assert error(last_flow([first, relight(second)])) < 0.2


def test_motion_is_seen_in_colour_alone():
    def equally_bright(image):
        tint = image / 255 - 0.5
        return np.stack([0.5 + tint, 0.5 - tint * 0.299 / 0.587, 0.5 + 0 * tint], axis=-1)

    assert error(last_flow(map(equally_bright, images(size=(96, 96))))) < 0.2


def test_the_loss_is_the_warp_error():
    learner = of.FlowLearner("cpu")
    last_flow([np.full((16, 16), 0.2), np.full((16, 16), 0.5)], learner)
    assert learner.loss == pytest.approx(0.3, abs=1e-5)
    learner.reset_state()
    last_flow(images((2, 0), size=(160, 112)), learner)
    assert learner.loss < 0.003


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image.astype(np.uint16) * 257,
        lambda image: (image.astype(np.uint16) * 257).astype(">u2"),
        lambda image: image / 255,
        lambda image: np.stack([image] * 3, axis=-1),
        lambda image: np.stack([image] * 3 + [0 * image], axis=-1),
        lambda image: image[::-1].copy()[::-1, :, None],
        lambda image: torch.from_numpy(image).float() / 255,
    ],
)
def test_every_kind_of_image_gives_the_same_flow(convert):
    frames = images()
    np.testing.assert_allclose(last_flow(map(convert, frames)), last_flow(frames), atol=2e-3)


def test_twelve_bit_images_in_sixteen_bits_are_not_too_dim():
    assert error(last_flow([image.astype(np.uint16) * 16 for image in images()])) < 0.1


def test_a_caller_may_reuse_its_buffer():
    learner, buffer = of.FlowLearner("cpu"), torch.empty(48, 64)
    for image in images():
        flow = learner.step(buffer.copy_(torch.from_numpy(image) / 255))
    assert error(flow) < 0.1


@pytest.mark.parametrize("size", [(16, 16), (17, 23), (51, 37), (130, 9)])
def test_small_and_odd_frames(size):
    flow = last_flow(images((0.6, -0.4), frames=3, size=size))
    assert flow.shape == (size[1], size[0], 2)
    assert error(flow, (0.6, -0.4)) < 0.15


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (40, 1)])
def test_frames_of_a_few_pixels_give_finite_flow(size):
    flow = last_flow(images((0.5, 0), frames=3, size=size))
    assert flow.shape == (size[1], size[0], 2)
    assert np.isfinite(flow).all()


def test_flow_is_zero_as_soon_as_the_motion_stops():
    frames = images(frames=4)
    assert np.abs(last_flow([*frames, frames[-1]])).max() < 0.01


@pytest.mark.parametrize("shade", [0, 255])
def test_blank_frames_have_no_flow_and_do_no_harm(shade):
    learner, frames = of.FlowLearner("cpu"), images(frames=3)
    last_flow(frames, learner)
    for _ in range(9):
        assert np.abs(learner.step(np.full_like(frames[0], shade))).max() < 1e-3
    assert not learner.scene_cut
    assert error(last_flow(frames, learner)) < 0.1


def test_a_scene_cut_has_no_flow_and_the_next_pair_is_right():
    learner, (first, second) = of.FlowLearner("cpu"), images((-3, 2), seed=1)
    last_flow(images(frames=3), learner)
    assert np.abs(learner.step(first)).max() < 1e-4
    assert learner.scene_cut
    assert error(learner.step(second), (-3, 2)) < 0.1
    assert not learner.scene_cut


def test_the_integrator_is_swappable():
    exact = last_flow(images())
    implicit = last_flow(images(), of.FlowLearner("cpu", method="imex_euler"))
    np.testing.assert_allclose(implicit, exact * 50 / 51, atol=1e-5)
    # Radau IIA's stability function is (1 + 2z/5 + z²/20)/(1 − 3z/5 + 3z²/20 − z³/60).
    collocated = last_flow(images(), of.FlowLearner("cpu", method="radau5"))
    np.testing.assert_allclose(collocated, exact * (1 - 106 / (406 + 50**3 / 60)), atol=1e-4)
    for method in ("rk4", "trapezoid"):
        with pytest.raises(ValueError, match="unstable or rings"):
            of.FlowLearner("cpu", method=method)


@contextmanager
def doubles_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, doubles_by_default, lambda: torch.autocast("cpu")]
)
def test_the_caller_s_modes_change_nothing(mode):
    with mode():
        flow = last_flow(images(frames=3))
    assert np.array_equal(flow, last_flow(images(frames=3)))


def test_the_estimator_compiles_as_one_graph_inside_a_caller_s_compiled_function():
    graphs, frames, learner = [], images(frames=3, size=(24, 16)), of.FlowLearner("cpu")
    learner.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    step = torch.compile(learner.step, backend="eager")
    flow = [step(image, learn=False) for image in frames][-1]
    assert len(graphs) == 1
    assert of.endpoint_error(flow, last_flow(frames, learn=False)) < 0.02


def test_the_seed_decides_the_weights_and_leaves_torch_s_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (
        weights(of.FlowLearner("cpu", seed, pretrained=False)) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("image", "kind", "message"),
    [
        (np.zeros((10, 12), np.uint8), ValueError, "12x10, but the last was 64x48"),
        (np.zeros((3, 48, 64), np.uint8), ValueError, r"\(3, 48, 64\)"),
        (np.zeros((48, 64), np.int64), TypeError, "int64"),
        (np.full((48, 64), 255.0), ValueError, r"\[0, 1\]"),
        (np.full((48, 64), np.nan), ValueError, "finite"),
        (None, TypeError, "NoneType"),
    ],
)
def test_a_bad_image_is_refused_and_changes_nothing(image, kind, message):
    learner, (first, second) = of.FlowLearner("cpu"), images()
    learner.step(first)
    with pytest.raises(kind, match=message):
        learner.step(image)
    assert np.array_equal(learner.step(second), last_flow([first, second]))


def test_a_reset_admits_another_size_within_the_limit():
    learner = of.FlowLearner("cpu", config=of.FlowConfig(max_pixels=5000))
    last_flow(images(), learner)
    learner.reset_state()
    with pytest.raises(ValueError, match="100x100 frame is too large"):
        learner.step(np.zeros((100, 100), np.uint8))
    assert error(last_flow(images(size=(70, 70)), learner)) < 0.1


@pytest.mark.parametrize(
    ("seen", "pretrained"), [(0, True), (1, True), (4, True), (6, True), (3, False)]
)
def test_a_checkpoint_resumes_exactly(tmp_path, seen, pretrained):
    frames, config = images(frames=9, noise=0.05), of.FlowConfig(lesson_every=2)
    learner = of.FlowLearner("cpu", 3, config=config, pretrained=pretrained, method="imex_euler")
    for image in frames[:seen]:
        learner.step(image)
    learner.save(tmp_path / "checkpoint")
    resumed = of.FlowLearner.load(tmp_path / "checkpoint", "cpu")
    assert np.array_equal(last_flow(frames[seen:], resumed), last_flow(frames[seen:], learner))


def test_a_pickled_learner_goes_on_as_the_original_does():
    frames, learner = images(frames=7, noise=0.05), of.FlowLearner("cpu")
    last_flow(frames[:3], learner)
    copy = pickle.loads(pickle.dumps(learner))
    assert np.array_equal(last_flow(frames[3:], copy), last_flow(frames[3:], learner))


def test_a_foreign_newer_or_damaged_checkpoint_is_refused(tmp_path):
    path = tmp_path / "checkpoint"
    of.FlowLearner("cpu").save(path)
    data = path.read_bytes()
    for content, message in [
        (data[:-10], "damaged"),
        (data.replace(b'"version":"2"', b'"version":"9"'), "version 9"),
        (data[: len(data) // 2].ljust(len(data), b"\0"), "damaged"),
        (data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (data.replace(b"pairs", b"Pairs"), "damaged"),
        (data.replace(b'"F32"', b'"I32"', 1), "damaged"),
        (data.replace(b'"checksum"', b'"checksun"'), "damaged"),
        (safetensors.torch.save({"x": torch.zeros(1)}), "not an optical-flow checkpoint"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            of.FlowLearner.load(path)


def test_the_frame_step_stays_on_the_device():
    """The meta device raises on reading a value, on mixed devices and on data-dependent shapes."""
    learner = of.FlowLearner("meta")
    for image in images(frames=2, size=(27, 25)):
        flow = learner.step_on_device(image, learn=False)
    assert flow.is_meta
    assert flow.shape == (25, 27, 2)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        result = function(*args, **(kwargs or {}))
        if any(torch.is_tensor(x) and x.is_meta for x in tree_leaves(result)):
            self.calls.append((function, [describe(x) for x in leaves]))
        return result


def describe(x):
    return (x.device.type, x.shape) if torch.is_tensor(x) else x


@pytest.mark.parametrize(("learn", "pretrained"), [(True, True), (True, False), (False, True)])
def test_every_step_makes_the_same_calls_with_nothing_from_the_host(learn, pretrained):
    """A CUDA graph replays one step's calls, and the numbers given to them, for ever after."""
    learner = of.FlowLearner("meta", config=of.FlowConfig(lesson_every=1), pretrained=pretrained)
    image, records = torch.empty(24, 32, 3, dtype=torch.uint8, device="meta"), []
    learner.step_on_device(image)
    learner.step_on_device(image, learn=learn)
    for _ in range(2):
        with Recorder() as recorder:
            learner.step_on_device(image, learn=learn)
        records.append(recorder.calls)
    assert len(records[0]) > 1000
    assert records[0] == records[1]
    arguments = [x for _, leaves in records[1] for x in leaves if isinstance(x, tuple)]
    assert {device for device, _ in arguments} == {"meta"}


@needs_cuda
@pytest.mark.filterwarnings("ignore:.*cuBLAS")
def test_the_cuda_graph_agrees_with_eager_steps():
    config = of.FlowConfig(lesson_every=2)
    replayed, eager = (of.FlowLearner("cuda", config=config) for _ in range(2))
    as_graphs = []
    for frame in of.layered_stream(frames=30, color=True, noise=0.05):
        flow, expected = replayed.step(frame.image), eager.step_on_device(frame.image)
        as_graphs.append(replayed.replayed)
    assert all(as_graphs[-20:])
    assert of.endpoint_error(flow, expected.cpu().numpy()) < 0.02
    assert (replayed.occlusion == eager.occlusion).mean() > 0.99
    assert (weights(replayed) - weights(eager)).abs().mean() < 1e-4


@needs_cuda
@pytest.mark.filterwarnings("ignore:.*cuBLAS")
def test_cuda_agrees_with_the_cpu():
    frames = [frame.image for frame in of.layered_stream(frames=24, noise=0.05)]
    on_gpu = last_flow(frames, learner := of.FlowLearner("cuda"))
    assert learner.replayed
    assert of.endpoint_error(on_gpu, last_flow(frames)) < 0.02


@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_frame_step_never_waits_for_cuda():
    learner = of.FlowLearner("cuda", config=of.FlowConfig(lesson_every=2))
    frames = [torch.from_numpy(image).cuda() for image in images(frames=4)]
    for image in frames[:2]:
        learner.step_on_device(image)
    torch.cuda.set_sync_debug_mode("error")
    try:
        flows = [learner.step_on_device(image) for image in frames[2:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(flows[-1].cpu().numpy()) < 0.1


def test_a_state_of_another_version_is_refused():
    learner = of.FlowLearner(device="cpu")
    learner.step(np.zeros((16, 16), np.uint8))
    saved = learner.hamiltonian.state_dict() | {"version": torch.tensor(99)}
    with pytest.raises(ValueError, match="version 99"):
        learner.hamiltonian.load_state_dict(saved)
