"""Each rewrite gives eager PyTorch's values and gradients."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import against_plain, hook, mean_of_model, sgd, trainer
from torch import nn
from torch._subclasses import FakeTensorMode

import canter
from canter.core.batches import MicroBatch
from canter.kernels import draws, eager, processor, products, registry, tiles
from canter.kernels.eager import FastProducts
from canter.kernels.modes import Rewrites
from canter.private.tracing import building_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(processor, "ONEDNN_PAYS", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(processor, "TILES_PAY", True)


def with_gradients(fn, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = fn(*leaves)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, torch.autograd.grad((output * weights).sum(), leaves)


LAYOUTS = [
    lambda rows, columns: torch.randn(rows, columns),
    lambda rows, columns: torch.randn(columns, rows).t(),
    lambda rows, columns: torch.randn(rows, 2 * columns + 1)[:, 1::2],
    lambda rows, columns: torch.randn(columns).expand(rows, -1),
]


def pooled_and_not(x):
    return F.max_pool2d(x, 2).sum((2, 3)) + x.mean((2, 3))


def normed(x, weight, scale):
    x = F.batch_norm(F.conv1d(x, weight, padding="same", dilation=2), None, None, scale, training=True).relu_()
    return F.adaptive_avg_pool1d(F.group_norm(x, 4, scale).sin(), 1)


IMAGES = torch.randn(8, 3, 17, 15, generator=torch.Generator().manual_seed(0))
CASES = {
    "large product": (F.linear, [(70, 300), (260, 300), (260,)]),
    "strided product": (lambda a, b: a[:, ::2] @ b[::2, 1:], [(70, 600), (600, 261)]),
    "scaled product": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), [(70, 260), (70, 300), (300, 260)]),
    "full bias": (torch.addmm, [(70, 260), (70, 300), (300, 260)]),
    "heavy product": (F.linear, [(16, 1500), (1200, 1500), (1200,)]),
    "tall product": (F.linear, [(3000, 40), (200, 40), (200,)]),
    "tiles": (F.linear, [(37, 100), (77, 100), (77,)]),
    "patches": (lambda w, b: F.conv2d(IMAGES, w, b, (2, 1), (1, 2)), [(20, 3, 3, 5), (20,)]),
    "patches of an input": (lambda x, w: F.conv2d(x, w, padding=1), [(16, 2, 16, 16), (32, 2, 3, 3)]),
    "shared relu": (lambda x, w: pooled_and_not(F.conv2d(x, w).relu()), [(8, 8, 12, 12), (16, 8, 3, 3)]),
    "relu in place": (lambda x, w: F.max_pool2d(F.conv2d(x, w).relu_(), 3) * 2, [(8, 8, 12, 12), (16, 8, 3, 3)]),
    "small": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2)), [(2, 3, 9, 8), (5, 3, 3, 4), (5,)]),
    "small, one patch": (F.conv2d, [(1, 4, 5, 5), (7, 4, 5, 5), (7,)]),
    "small, one filter": (lambda x, w: F.conv2d(x, w, padding="same"), [(3, 2, 6, 7), (1, 2, 3, 3)]),
    "depthwise": (lambda x, w, b: F.conv2d(x, w, b, 1, (1, 0), 1, 24), [(8, 24, 15, 17), (24, 1, 3, 3), (24,)]),
    "depthwise 1-d": (lambda x, w: F.conv1d(x, w, None, 1, 5, 1, 32), [(16, 32, 99), (32, 1, 6)]),
    "embedding": (lambda w: F.embedding(torch.tensor([[5, 9000, 5], [3, 0, 3]]), w, padding_idx=3), [(9001, 32)]),
    "one row": (F.linear, [(1, 30), (20, 30), (20,)]),
    "one channel": (lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), 2).view(32, -1), [(32, 1, 27, 27), (16, 1, 5, 5)]),
    "groups": (lambda x, w: F.max_pool2d(F.conv2d(x, w, None, 2, 1, 1, 2), (3, 2)), [(16, 16, 23, 23), (32, 8, 3, 3)]),
    "overlap": (lambda x, w: F.max_pool2d(F.conv2d(x, w, padding="same"), 3, 2), [(16, 16, 13, 13), (32, 16, 3, 3)]),
    "1-d": (lambda x, w: F.max_pool1d(F.conv1d(x, w, None, 2, 3, 2), 3).view(16, -1), [(16, 24, 201), (32, 24, 5)]),
    "average": (lambda x, w: F.adaptive_avg_pool2d(F.conv2d(x, w), 1).relu_(), [(16, 16, 13, 13), (32, 16, 3, 3)]),
    "mean": (lambda x, w: F.conv2d(x, w).mean((-1, 2), True).relu_(), [(16, 16, 13, 13), (32, 16, 3, 3)]),
    "other mean": (lambda x, w: torch.mean(F.conv2d(x, w), dim=2), [(16, 16, 13, 13), (32, 16, 3, 3)]),
    "1-d norms": (normed, [(16, 24, 201), (32, 24, 4), (32,)]),
    "indices": (lambda x: x[torch.tensor([0, -1, 0])].gather(1, torch.tensor([[2], [0], [1]])), [(4, 3)]),
}


@pytest.mark.parametrize(
    ("case", "where"),
    [(case, tier) for case in CASES for tier in ("traced", "native")]
    + [(case, "eager") for case in CASES if "product" in case],
)
def test_values_and_gradients(case, where):
    fn, shapes = CASES[case]
    inputs = [torch.randn(shape) for shape in shapes]
    expected = with_gradients(fn, inputs)
    if where != "eager":
        with building_for(where == "native"), (rewrites := Rewrites(CPU)), rewrites.functions:
            got = with_gradients(fn, inputs)
    else:
        fast = FastProducts(nn.Linear(2048, 2048), CPU, allowed=True)
        with eager.session(), fast.on(MicroBatch(torch.ones(64))):
            got = with_gradients(fn, inputs)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-3)


@given(st.lists(st.integers(1, 40), min_size=3, max_size=3), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_tiles_at_any_size_and_layout(sizes, left, right):
    a, b = left(*sizes[:2]), right(*sizes[1:])
    product = tiles.oriented(a, b)
    torch.testing.assert_close(product, a @ b, rtol=1e-4, atol=1e-4)
    assert product.is_contiguous()


@given(st.lists(st.integers(1, 70), min_size=3, max_size=3), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_onednn_at_any_size_and_layout(sizes, left, right):
    a, b = left(*sizes[:2]), right(*sizes[1:])
    product = products.onednn(a, b)
    torch.testing.assert_close(product, a @ b, rtol=1e-4, atol=1e-4)
    assert product.is_contiguous()


@pytest.mark.parametrize("shape", [(32, 24, 19, 19), (40, 24, 300)])
@pytest.mark.parametrize(("affine", "tracks"), [(True, True), (False, False)])
@pytest.mark.parametrize("native", [False, True])
def test_batch_norm_is_precise_far_from_zero(shape, affine, tracks, native):
    x = (torch.randn(shape) + 1000).movedim(1, -1).contiguous().movedim(-1, 1)
    ours = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(24, 1e-3, 0.3, affine, tracks)
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    exact, weights = copy.deepcopy(ours).double(), torch.randn(shape)

    def results(module, x):
        y = module(x := x.detach().requires_grad_())
        return y, torch.autograd.grad((y * weights).sum(), [x, *module.parameters()]), list(module.buffers())

    with building_for(native), Rewrites(CPU), torch.profiler.profile() as profile:
        got = results(ours, x)
    assert "aten::rsqrt" in {event.name for event in profile.events()}
    torch.testing.assert_close(got[0], results(copy.deepcopy(exact), x.double())[0].float(), rtol=0, atol=2e-3)
    torch.testing.assert_close(got, results(exact, x.double()), rtol=1e-3, atol=3e-2, check_dtype=False)


@pytest.mark.inductor
def test_a_convolutional_net_as_native_code():
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.AvgPool2d(2), nn.Flatten(), nn.Linear(20 * 36, 45), nn.Tanh(), nn.Linear(45, 3),
    )  # fmt: skip
    data = torch.randn(46, 3, 24, 24), torch.randint(3, (46,))
    against_plain(model, data, 23, lambda m: sgd(m, 0.01), compile=True, close={"rtol": 1e-3, "atol": 1e-4})


@pytest.mark.inductor
def test_momentum_is_not_copied_into_a_library_product(monkeypatch):
    monkeypatch.setattr(processor, "ONEDNN_PAYS", False)
    monkeypatch.setattr(processor, "TILES_PAY", False)
    model, data = nn.Linear(900, 800, bias=False), (torch.randn(32, 900), torch.randint(800, (32,)))
    with torch.profiler.profile() as profile:
        against_plain(model, data, 16, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9), compile=True)
    assert {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()} == {"aten::mm"}


def test_one_row_in_bf16_is_summed_in_fp32():
    a, b = torch.randn(1, 700).bfloat16(), torch.randn(700, 30).bfloat16()
    torch.testing.assert_close(products.plain_mm(a, b), (a.double() @ b.double()).bfloat16())


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize(
    ("rows", "width", "layers", "both_ways", "bias", "batch_first"),
    [(48, 96, 1, False, True, True), (3, 8, 2, True, False, False), (48, 400, 1, False, True, False)],
)
def test_recurrent_layers(kind, rows, width, layers, both_ways, bias, batch_first):
    with FakeTensorMode():  # as capture would: torch 2.11 crashes if the first thread to enter one has ended
        pass
    module = getattr(nn, kind.upper())(5, width, layers, bias, batch_first, bidirectional=both_ways)
    x = torch.randn((rows, 4, 5) if batch_first else (4, rows, 5))
    state = torch.randn(layers * (1 + both_ways), rows, width)

    def using(function):
        def run(x, h, *weights):
            hidden = h if kind == "gru" else (h, h * 2)
            outputs = function(x, hidden, list(weights), bias, layers, 0.0, True, both_ways, batch_first)
            return torch.cat([output.flatten() for output in outputs])

        return with_gradients(run, [x, state, *module.parameters()])

    torch.testing.assert_close(using(registry.for_capture()[kind]), using(getattr(torch, kind)), rtol=1e-4, atol=1e-4)


class Using(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use, self.head = layer, use, nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.use(self.layer, x))


def test_a_compiled_layer_s_last_state_may_be_written_to():
    model = Using(nn.LSTM(4, 3, batch_first=True), lambda layer, x: layer(x)[1][1][-1].relu_())
    against_plain(model, (torch.randn(12, 5, 4), torch.randint(3, (12,))), 4, compile=True)


@pytest.mark.parametrize(
    ("layer", "shape"), [(partial(nn.Conv2d, 3, 16, 3), (8, 6, 6, 3)), (partial(nn.BatchNorm1d, 5), (8, 6, 5))]
)
def test_a_write_through_a_view_of_a_transposed_input_s_result(layer, shape):
    def use(layer, x):
        y = layer(x.transpose(1, -1))
        y.flatten(1).relu_()
        return y.flatten(2).mean(2)[:, :3]

    against_plain(Using(layer(), use), (torch.randn(shape), torch.randint(3, (8,))), 4, compile=True)


class Masked(nn.Linear):
    def forward(self, x):
        return torch.stack([F.dropout(x, 0.3), F.dropout(x, 0.3)], 1) * self.weight


@pytest.mark.inductor
def test_dropout_masks_are_independent_and_reach_backward():
    model, masks = Masked(1, 1), []
    model.weight.data.fill_(1)

    def look(t, e):
        masks.append(e.output)
        torch.testing.assert_close(e.input_grads * e.output.numel(), e.output.sum(1))

    loss = canter.Objective(lambda m, x: canter.Loss((output := m(x)).mean(), output=output))
    watch = hook(needs=["output", "input_grads"], on_step=look)
    fitted = trainer(model, loss, torch.optim.SGD(model.parameters(), 0), hooks=[watch], compile=True)
    fitted.fit(torch.ones(256, 512), epochs=12, batch_size=256)
    values = torch.stack(masks)
    torch.testing.assert_close(values.unique(), torch.tensor([0, 1 / 0.7]))
    kept = ((values > 0).double().numpy() - 0.7) / 0.21**0.5
    assert abs(kept.mean()) * kept.size**0.5 < 4.5
    for axis in range(4):  # steps, rows, layers, columns
        for lag in (1, 2, 16, 64)[: 1 if kept.shape[axis] == 2 else 2 if axis == 0 else 4]:
            along = np.moveaxis(kept, axis, 0)
            pairs = along[lag:] * along[:-lag]
            assert abs(pairs.mean()) * pairs.size**0.5 < 4.5
    assert stats.kstest(kept.sum((0, 1, 2)) / (kept.size / 512) ** 0.5, "norm").pvalue > 1e-4


@pytest.mark.parametrize("keys", [(0, 0), (1, 0), (-5, 2**31 - 1)])
def test_the_hash_is_uniform_and_avalanches(keys):
    counter, keys = torch.arange(1 << 18, dtype=torch.int32), torch.tensor(keys, dtype=torch.int32)
    bits = draws.random_bits(counter, keys)
    top = (bits >> 28) & 15
    assert stats.chisquare(torch.bincount((top[0::2] * 16 + top[1::2]).long())).pvalue > 1e-4
    sample = counter[::16] * 2
    others = [draws.random_bits(sample ^ (1 << bit), keys) for bit in range(19, 30)]
    others += [
        draws.random_bits(sample + 1, keys),
        draws.random_bits(sample, keys ^ torch.tensor([0, 1], dtype=torch.int32)),
    ]
    for other in others:
        flips = ((draws.random_bits(sample, keys) ^ other)[:, None] >> torch.arange(32) & 1).double().mean(0)
        assert (flips - 0.5).abs().max() < 0.02


def test_an_overflowing_product_is_caught_by_its_factors():
    model = nn.Linear(16, 16, bias=False)
    model.weight.data.zero_()
    loss = canter.Objective(lambda m, x: (m(x) * 1e30).sum())
    with pytest.raises(canter.NonFiniteError, match="gradient"):
        trainer(model, loss, compile=True).fit(torch.full((2, 16), 1e30), epochs=1, batch_size=1)
    assert not model.weight.any()


def test_our_kernels_serve_a_fit_and_are_gone_after_it():
    def replaced():
        return "private" in dump("aten::mm")

    dump, during = torch._C._dispatch_dump, []
    watch = hook(on_step=lambda t, e: during.append(replaced()))
    for compile in ("auto", False):
        fitted = trainer(nn.Linear(300, 300), mean_of_model(), hooks=[watch], compile=compile)
        fitted.fit(torch.ones(64, 300), epochs=1, batch_size=64)
    assert during == [True, False] and not replaced()
