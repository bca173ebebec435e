"""CUDA graphs and TF32, on a stand-in for CUDA that runs on the CPU."""

import pickle
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import learning_laws as ll
import optical_flow as of
from optical_flow import devices
from optical_flow.learner import online
from optical_flow.learner.training_pairs.draws import Draws
from optical_flow.paper import learner as paper
from optical_flow.replay import WARM_UP_CALLS, Replay, Synchronizations

CPU, CUDA, META = map(torch.device, ("cpu", "cuda", "meta"))


class Graph(TorchDispatchMode):
    """As CUDA's: a capture changes nothing, and a replay repeats its calls on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with self:  # under inference mode, calls arrive before they are split into kernels
            if (result := function.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        if torch.Tag.data_dependent_output in function.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        if function._schema.is_mutable:
            targets = tree_leaves((kwargs or {}).get("out", args[0]))
            self.overwritten += [(x.detach(), x.clone()) for x in targets]
        result = function(*args, **(kwargs or {}))
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.calls.append((function, *call))
        return result

    @torch.inference_mode()  # a real graph knows nothing of autograd
    def replay(self):
        for function, args, kwargs, result in self.calls:
            fresh = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old):
                    old.copy_(new)


@pytest.fixture
def cuda(monkeypatch):
    """Notes the current stream, and the error mode of each capture."""

    def new_stream(device=None):
        return SimpleNamespace(wait_stream=lambda other: None, device=device)

    state = SimpleNamespace(stream=new_stream(), captures=[])

    @contextmanager
    def stream(chosen):
        before, state.stream = state.stream, chosen
        try:
            yield
        finally:
            state.stream = before

    @contextmanager
    def capture(graph, stream, capture_error_mode="global"):
        state.captures.append(capture_error_mode)
        before, state.stream = state.stream, stream
        try:
            with graph:
                yield
        finally:
            with torch.inference_mode():
                for tensor, values in reversed(graph.overwritten):
                    tensor.copy_(values)
        state.stream = before  # like torch's, not after a failure

    fakes = {"Stream": new_stream, "stream": stream, "CUDAGraph": Graph, "graph": capture}
    fakes |= {"device": nullcontext, "current_stream": lambda: state.stream}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for module in (online, paper):
        monkeypatch.setattr(module, "has_graphs", lambda device: True)
    monkeypatch.setattr("optical_flow.fusion.kernels.lanes", lambda: 0)  # CUDA runs torch's calls
    monkeypatch.setattr("optical_flow.fusion.convolution.suits", lambda x, layer: False)
    monkeypatch.setattr("gc.collect", lambda: 0)  # which is slow with many tests loaded
    return state


def images(frames, size=(24, 16)):
    return [frame.image for frame in of.layered_stream(frames=frames, size=size)]


def running_sums(function, total):
    replay = Replay(function, total)
    return replay, [float(replay(torch.tensor(float(n)))) for n in range(1, 7)]


def test_a_function_is_captured_once_and_other_threads_cannot_spoil_that(cuda):
    total, calls = torch.zeros(()), []
    replay, sums = running_sums(lambda x: calls.append(x) or total.add_(x), total)
    assert sums == [1, 3, 6, 10, 15, 21]
    assert replay.captured
    assert len(calls) == WARM_UP_CALLS + 1
    assert cuda.captures == ["thread_local"]


def test_a_function_that_reads_the_device_is_never_captured(cuda):
    total = torch.zeros(())
    with pytest.warns(RuntimeWarning, match="waits for the device, in item") as caught:
        replay, sums = running_sums(lambda x: total.add_(x.item()), total)
    assert sums == [1, 3, 6, 10, 15, 21]
    assert (replay.captured, cuda.captures, len(caught)) == (False, [], 1)


def test_a_failed_capture_loses_no_step_and_restores_the_stream(cuda):
    total, stream = torch.zeros(()), cuda.stream

    def reads_unseen(x):
        return total.add_(x) + torch.arange(x).sum() * 0

    with pytest.warns(RuntimeWarning, match="not permitted when stream is capturing"):
        replay, sums = running_sums(reads_unseen, total)
    assert sums == [1, 3, 6, 10, 15, 21]
    assert (replay.captured, len(cuda.captures)) == (False, 1)
    assert cuda.stream is stream


def test_copies_from_the_host_count_as_waiting():
    x = torch.empty(2, device=META)
    with Synchronizations(META) as waits:
        x.copy_(torch.ones(2)), torch.tensor([1.0], device=META), torch.ones(2).to(META)
        x.to(torch.float16), x.copy_(x + 1), torch.ones(2).sum().item()
    assert waits.calls == ["copy_", "tensor", "to"]


def test_the_flow_learner_replays_both_steps_through_resets(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr("optical_flow.replay.WARM_UP_CALLS", 1)
    config = of.FlowConfig(lesson_every=2)
    learner, eager = (of.FlowLearner("cpu", config=config, pretrained=False) for _ in range(2))

    def compare(frames):
        for image in frames:
            flow, expected = learner.step(image), eager.step_on_device(image)
            if flow is not None:
                np.testing.assert_allclose(flow, expected, atol=1e-4)
        return learner.replayed

    frames = images(5)
    assert compare(frames)
    learner.hamiltonian.reset_state(), eager.hamiltonian.reset_state()
    assert compare(frames[-1:])
    torch.testing.assert_close(learner.hamiltonian.state, eager.hamiltonian.state)
    learner.reset_state(), eager.reset_state()
    learner.save(tmp_path / "between")
    assert of.FlowLearner.load(tmp_path / "between", "cpu").step(frames[0][:8]) is None
    assert not compare(frames[:1])
    assert compare(frames[1:2])
    assert len(cuda.captures) == 2
    learner.reset_state()
    for image in images(2, (8, 8)):
        flow = learner.step(image, learn=False)
    assert (flow.shape, learner.replayed) == ((8, 8, 2), False)


def test_a_graph_of_the_flow_learner_adapts_as_eager_steps_do(cuda, monkeypatch):
    monkeypatch.setattr("optical_flow.replay.WARM_UP_CALLS", 1)
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: False)  # Muon amplifies rounding
    config = of.FlowConfig(lesson_every=1, mass=50)
    learner, eager = (of.FlowLearner("cpu", config=config) for _ in range(2))
    for frame in of.translation_stream(frames=7, size=(32, 32)):
        flow, expected = learner.step(frame.image), eager.step_on_device(frame.image)
    assert learner.replayed
    assert learner.model.averaged[1] == 3
    changes = (x.model.average - x.model.home for x in (learner, eager))
    assert torch.cosine_similarity(*changes, dim=0) > 0.99
    assert of.endpoint_error(flow, expected.numpy()) < 2e-3


def test_the_flow_learner_keeps_an_implicit_method_out_of_graphs(cuda, monkeypatch):
    monkeypatch.setattr(online, "Replay", None)
    learner = of.FlowLearner("cpu", method="backward_euler")
    flows = [learner.step(image, learn=False) for image in images(2, (4, 4))]
    assert flows[-1].shape == (4, 4, 2)
    assert not learner.replayed


def small_paper_learner(cuda_graph=False, **settings):
    torch.manual_seed(0)
    config = of.PaperConfig(min_steps=2, max_steps=2, precision="float32", **settings)
    network = nn.Conv2d(2, 2, 3, padding=1)
    return of.PaperLearner(network, config=config, device="cpu", cuda_graph=cuda_graph)


def test_the_paper_learner_replays_through_a_reset_and_a_copy(cuda):
    learner, eager = small_paper_learner(cuda_graph=True), small_paper_learner()
    frames = images(WARM_UP_CALLS + 4)
    for _ in range(2):
        learner.reset_state(), eager.reset_state()
        flows = [(learner.step(image), eager.step(image)) for image in frames]
        np.testing.assert_allclose(*flows[-1], atol=1e-6)
    assert len(cuda.captures) == 2
    copy = pickle.loads(pickle.dumps(learner))
    np.testing.assert_allclose(copy.step(frames[0]), eager.step(frames[0]), atol=1e-6)


def test_the_paper_learner_refuses_a_graph_of_an_implicit_method():
    with pytest.raises(ValueError, match="implicit method"):
        small_paper_learner(cuda_graph=True, method="backward_euler")


def test_a_graph_of_any_hamiltonian_learner_survives_its_reset(cuda):
    def learner():
        torch.manual_seed(0)
        model, loss = ll.from_cell(nn.Bilinear(2, 2, 2)), lambda y: y.square().sum()
        return ll.HamiltonianLearner(model, loss, torch.ones(2), costate=ll.Forward())

    replayed, eager, z = learner(), learner(), torch.ones(2)
    replay = Replay(lambda z: replayed.step(z, dt=0.1, check=False), z)
    for _ in range(2):
        replayed.reset_state(), eager.reset_state()
        for _ in range(WARM_UP_CALLS + 2):
            replay(z), eager.step(z, dt=0.1)
        torch.testing.assert_close(replayed.state_dict(), eager.state_dict())
    assert replay.captured


def precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


def test_tf32_is_off_until_the_last_user_leaves(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with devices.without_tf32(CPU):
        assert precisions() == ("tf32", "tf32")
    with devices.without_tf32(CUDA):
        with devices.without_tf32(CUDA):
            assert precisions() == ("ieee", "ieee")
        assert precisions() == ("ieee", "ieee")
    assert precisions() == ("tf32", "tf32")
    assert torch.backends.cudnn.allow_tf32  # torch raises here if its settings are at odds


@pytest.mark.parametrize(
    ("module", "make"),
    [(online, lambda: of.FlowLearner("cpu", pretrained=False)), (paper, small_paper_learner)],
)
def test_no_convolution_forward_or_backward_may_use_tf32(module, make, monkeypatch):
    seen = set()

    class Convolutions(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "convolution" in str(function):
                seen.add((function.overloadpacket.__name__, precisions()[0]))
            return function(*args, **(kwargs or {}))

    monkeypatch.setattr(module, "without_tf32", lambda device: devices.without_tf32(CUDA))
    learner = make()
    with Convolutions():
        for image in images(2):
            learner.step(image)
    assert seen == {("convolution", "ieee"), ("convolution_backward", "ieee")}


def test_only_a_copy_from_cuda_is_pinned(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    empty, pinned, flow = torch.empty, [], torch.arange(3.0)

    def unpinned(*args, pin_memory, **options):
        pinned.append(pin_memory)
        return empty(*args, **options)

    monkeypatch.setattr(torch, "empty", unpinned)
    copies = [devices.to_numpy(flow), devices.to_numpy(flow.as_subclass(OnCuda))]
    flow.zero_()
    assert pinned == [False, True]
    assert [x.tolist() for x in copies] == [[0, 1, 2]] * 2


def test_a_device_draws_its_numbers_by_exact_arithmetic():
    """A root's last bit differs between devices, and would change a draw altogether."""
    number = torch.ones((), dtype=torch.int64, device=META)
    Draws(number)  # the first copies its table
    with Graph() as graph:
        Draws(number)
    used = {function.overloadpacket.__name__ for function, *_ in graph.calls}
    assert used == {"remainder", "mul", "add", "sub", "_to_copy"}
