"""Eager and compiled steps both equal a plain PyTorch loop."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TIER, against_plain, classes, hook, mlp, plain_loop, sgd, trainer
from torch import nn, optim

import canter

EXACT = {"rtol": 1e-8, "atol": 1e-10}
DECAY = {"weight_decay": st.sampled_from([0, 0.1]), "maximize": st.booleans()}
ADAM = DECAY | {"betas": st.sampled_from([(0.9, 0.999), (0.0, 0.5)]), "eps": st.sampled_from([1e-6, 1e-2])}
SETTINGS = {
    optim.SGD: st.fixed_dictionaries(
        DECAY | {"momentum": st.sampled_from([0, 0.9]), "dampening": st.sampled_from([0, 0.3])}
    )
    | st.just({"momentum": 0.8, "nesterov": True}),
    optim.Adam: st.fixed_dictionaries(ADAM | {"amsgrad": st.booleans(), "decoupled_weight_decay": st.booleans()}),
    optim.AdamW: st.fixed_dictionaries(ADAM | {"amsgrad": st.booleans()}),
    optim.Adamax: st.fixed_dictionaries(ADAM),
    optim.NAdam: st.fixed_dictionaries(ADAM | {"decoupled_weight_decay": st.booleans()}),
    optim.RAdam: st.fixed_dictionaries(ADAM | {"decoupled_weight_decay": st.booleans()}),
    optim.RMSprop: st.fixed_dictionaries(DECAY | {"momentum": st.sampled_from([0, 0.5]), "centered": st.booleans()}),
    optim.Adagrad: st.fixed_dictionaries(
        DECAY | {"lr_decay": st.sampled_from([0, 0.1]), "initial_accumulator_value": st.just(0.1)}
    ),
    optim.Adadelta: st.fixed_dictionaries(DECAY),
    optim.Rprop: st.just({}),
    optim.ASGD: st.just({}),  # it has no rule, so its own step runs
}


class Residual(nn.Module):
    """It uses one layer twice and another never."""

    def __init__(self):
        super().__init__()
        self.used, self.idle = nn.Linear(8, 8), nn.Linear(2, 2)

    def forward(self, x):
        return x + self.used(self.used(x).sin())


@pytest.mark.parametrize("kind", SETTINGS)
@settings(max_examples=3)
@given(data=st.data())
def test_any_optimizer_model_batch_size_and_accumulation(kind, data):
    first, second = data.draw(SETTINGS[kind]), data.draw(SETTINGS[kind])
    middle = data.draw(st.sampled_from([nn.GELU, Residual, lambda: nn.LayerNorm(8)]))
    size, accumulate = data.draw(st.integers(1, 9)), data.draw(st.sampled_from([1, 1, 3]))
    clip = data.draw(st.sampled_from([None, 0.2]))

    def make(model):
        params = list(model.parameters())
        return kind([{"params": params[:2], **first}, {"params": params[2:], "lr": 0.003, **second}], lr=0.01)

    close = {"rtol": 1e-5, "atol": 1e-7} if kind is optim.NAdam else EXACT  # it keeps a product in float32
    for compile in TIER:
        options = {"accumulate": accumulate, "clip": clip, "compile": compile, "close": close}
        fitted = against_plain(mlp(middle()).double(), classes(29, dtype=torch.float64), size, make, **options)
        assert fitted.plan.tier == TIER[compile]


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_a_group_may_hold_keys_of_the_user_s_own(kind):
    def make(model):
        return kind([{"params": model.parameters(), "lr_decay": 0.5, "betas": (0.1, 0.2)}], lr=0.01)

    against_plain(mlp(), classes(), 8, make, compile=False)


def test_adagrad_whose_model_is_cast_after_it_was_made():
    def make(model):
        optimizer = optim.Adagrad(model.parameters())
        model.double()
        return optimizer

    against_plain(mlp(), classes(dtype=torch.float64), 8, make, compile=False)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.layer(self.embed(x))).transpose(1, 2)


class Flattens(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 5, bias=False), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3)
        )
        self.head = nn.Linear(8 * 8 * 8, 3)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1))


class Last(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.head = rnn, nn.LazyLinear(3)
        self(torch.zeros(2, 2, 4))

    def forward(self, x):
        return self.head(self.rnn(x)[0].mean(1))


MODELS = {
    "transformer": lambda: (Tied(), (torch.randint(7, (16, 5)), torch.randint(7, (16, 5)))),
    "conv": lambda: (Flattens(), (torch.randn(16, 1, 25, 25), torch.randint(3, (16,)))),
    "gru": lambda: (
        Last(nn.GRU(4, 6, 2, batch_first=True, bidirectional=True)),
        (torch.randn(16, 5, 4), classes(16)[1]),
    ),
    "lstm": lambda: (
        Last(nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True)),
        (torch.randn(16, 5, 4), classes(16)[1]),
    ),
    "wide": lambda: (nn.Sequential(nn.Linear(600, 900), nn.ReLU(), nn.Linear(900, 3)), classes(16, 600)),
}


@pytest.mark.parametrize("name", MODELS)
def test_kinds_of_model(name, compile):
    against_plain(*MODELS[name](), 8, lambda m: sgd(m, 0.02, momentum=0.9), compile=compile)


@pytest.mark.inductor
@pytest.mark.parametrize(
    "name", [n if n in ("conv", "gru") else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_kinds_of_model_as_native_code(name):
    against_plain(*MODELS[name](), 8, lambda m: sgd(m, 0.02, momentum=0.9), compile=True)


@pytest.mark.inductor
@pytest.mark.parametrize(("size", "accumulate"), [pytest.param(1, 1, marks=pytest.mark.slow), (4, 2)])
def test_adam_with_clipping_as_native_code(size, accumulate):
    def make(model):
        return optim.AdamW(model.parameters(), 0.01, amsgrad=True)

    against_plain(mlp(Residual()), classes(), size, make, clip=0.3, accumulate=accumulate, compile=True)


class Constant(nn.Module):
    def forward(self, x):
        return x * torch.tensor([1.0, 0.5, 0.2, 2.0] * 2)


@pytest.mark.inductor
def test_native_code_takes_constants_and_hands_out_tensors_that_last():
    model, data, outputs, expected = mlp(Constant()), classes(), [], []
    twin = copy.deepcopy(model)
    twin.register_forward_hook(lambda module, inputs, output: expected.append(output.detach()))
    keep = hook(needs=["output"], on_step=lambda t, e: outputs.append(e.output))
    trainer(model, hooks=[keep], compile=True).fit(data, epochs=1, batch_size=4, shuffle=False)
    plain_loop(twin, sgd(twin), data, 4)
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_cycle_of_rate_and_momentum_needs_one_graph(kind, builds):
    data, model = classes(22), mlp()
    twin = copy.deepcopy(model)
    ours, theirs = (
        optim.lr_scheduler.OneCycleLR(kind(m.parameters(), 0.1), 0.1, total_steps=18) for m in (model, twin)
    )
    trainer(model, optimizer=ours.optimizer, schedule=ours, compile=True).fit(
        data, epochs=3, batch_size=4, shuffle=False
    )
    plain_loop(twin, theirs.optimizer, data, 4, 3, after_step=lambda _: theirs.step())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(builds) == 1


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=[pytest.mark.inductor, pytest.mark.slow])])
@pytest.mark.parametrize("name", ["transformer", "gru", "lstm"])
def test_many_lengths_need_two_graphs(name, native, builds):
    if native and name != "gru":
        pytest.skip("one model shows that symbolic sizes reach native code")
    model, _ = MODELS[name]()
    lengths = [5, 9, 3, 1, 12, 7, 4, 16, 6, 11, 2, 8]
    if name == "transformer":
        batches = [(torch.randint(7, (4, n)), torch.randint(7, (4, n))) for n in lengths]
    else:
        batches = [(torch.randn(4, n, 4), torch.randint(3, (4,))) for n in lengths]
    twin = copy.deepcopy(model)
    trainer(model, compile=True).fit(batches, epochs=1)
    for batch in batches:
        plain_loop(twin, sgd(twin), batch, 4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert len(builds) == 2


def test_a_hugging_face_model_counts_its_tokens(compile):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    model, ids = GPT2LMHeadModel(config).eval(), torch.randint(11, (4, 6))
    labels, twin = ids.clone(), copy.deepcopy(model)
    labels[:2, 2:] = -100
    fitted = trainer(model, None, accumulate=2, metrics={"perplexity": canter.metrics.Perplexity()}, compile=compile)
    history = fitted.fit({"input_ids": ids, "labels": labels}, epochs=1, batch_size=2, shuffle=False)
    (loss := twin(input_ids=ids, labels=labels).loss).backward()
    sgd(twin).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert history["train/loss"] == pytest.approx([loss.item()])
    assert history["train/perplexity"] == pytest.approx([loss.exp().item()])
    assert fitted.predict({"input_ids": ids}, 3).logits.shape == (4, 6, 11)


def ignoring_afterwards(output, target):
    loss = nn.CrossEntropyLoss()
    loss.ignore_index = 2
    return loss.forward(output, target)


@pytest.mark.parametrize("criterion", [lambda o, t: nn.CrossEntropyLoss(ignore_index=2)(o, t), ignoring_afterwards])
def test_a_loss_module_that_is_made_in_the_criterion_counts_its_labels(criterion, compile):
    """The first batch ignores no label, so the graph's first check could not tell."""
    x, y = torch.randn(16, 4), torch.tensor([0, 1] * 4 + [0, 2, 2, 2] * 2)
    twin = copy.deepcopy(model := nn.Linear(4, 3))
    fitted = trainer(model, criterion, accumulate=4, compile=compile)
    history = fitted.fit((x, y), epochs=1, batch_size=4, shuffle=False)
    (loss := nn.CrossEntropyLoss(ignore_index=2)(twin(x), y)).backward()
    sgd(twin).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert history["train/loss"] == pytest.approx([loss.item()])
