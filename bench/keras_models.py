"""The benchmark's models in Keras, layer for layer and with the same first weights."""

import jax
import keras
import numpy as np
import torch
from keras import layers, ops
from torch import nn

from bench import job_list, workloads


def channels_last(x):
    x = x.permute(0, 2, 3, 1) if x.dim() == 4 else x
    return (x if x.is_floating_point() else x.int()).contiguous().numpy()


def _with(layer, weights, *inputs, **options):
    output = layer(*inputs, **options)
    layer.set_weights([weight.detach().numpy() for weight in weights if weight is not None])
    return output


def _sequence(x, modules):
    flattened = None  # the shape of images, which Keras flattens with their channels last
    for module in modules:
        if isinstance(module, nn.Linear) and flattened:
            weight = module.weight.unflatten(1, (flattened[-1], -1)).mT.flatten(1)
            x, flattened = _with(layers.Dense(module.out_features), [weight.t(), module.bias], x), None
        else:
            flattened = x.shape if isinstance(module, nn.Flatten) and len(x.shape) == 4 else flattened
            x = _layer(x, module)
    return x


def _convolution(x, module):
    options = {"padding": "same" if module.padding[0] else "valid", "use_bias": module.bias is not None}
    if module.groups > 1:
        layer, weight = layers.DepthwiseConv2D(module.kernel_size, **options), module.weight.permute(2, 3, 0, 1)
    else:
        layer = getattr(layers, f"Conv{len(module.kernel_size)}D")(module.out_channels, module.kernel_size, **options)
        weight = module.weight.movedim((1, 0), (-2, -1))
    return _with(layer, [weight, module.bias], x)


def _recurrent(x, rnn):
    if isinstance(rnn, nn.LSTM):
        weights = [rnn.weight_ih_l0.t(), rnn.weight_hh_l0.t(), rnn.bias_ih_l0 + rnn.bias_hh_l0]
        return _with(layers.LSTM(rnn.hidden_size), weights, x)
    w_input, w_state, *biases = (each.unflatten(0, (3, -1))[[1, 0, 2]].flatten(0, 1) for each in rnn.parameters())
    return _with(layers.GRU(rnn.hidden_size), [w_input.t(), w_state.t(), torch.stack(biases)], x)


def _attention(x, heads, qkv_weight, qkv_bias, out, dropout=0.0, **options):
    weights = []
    for weight, bias in zip(qkv_weight.chunk(3), qkv_bias.chunk(3)):
        weights += [weight.t().unflatten(1, (heads, -1)), bias.view(heads, -1)]
    weights += [out.weight.t().unflatten(0, (heads, -1)), out.bias]
    return _with(layers.MultiHeadAttention(heads, x.shape[-1] // heads, dropout=dropout), weights, x, x, **options)


def _bert(ids, mask, model):
    embed = model.bert.embeddings
    fixed = embed.position_embeddings.weight[: ids.shape[1]] + embed.token_type_embeddings.weight[0]
    x = _sequence(_plus(_layer(ids, embed.word_embeddings), fixed), [embed.LayerNorm, embed.dropout])
    for layer in model.bert.encoder.layer:
        own, out, last = layer.attention.self, layer.attention.output, layer.output
        qkv = (
            torch.cat([getattr(each, name) for each in (own.query, own.key, own.value)]) for name in ("weight", "bias")
        )
        attended = _attention(
            x, own.num_attention_heads, *qkv, out.dense, own.dropout.p, attention_mask=mask[:, None] > 0
        )
        x = _layer(x + _layer(attended, out.dropout), out.LayerNorm)
        x = _layer(x + _sequence(x, [layer.intermediate.dense, nn.GELU(), last.dense, last.dropout]), last.LayerNorm)
    return _sequence(x[:, 0], [model.bert.pooler.dense, nn.Tanh(), model.dropout, model.classifier])


def _layer(x, module):
    match module:
        case nn.Sequential():
            return _sequence(x, module)
        case nn.Flatten():
            return layers.Flatten()(x) if module.end_dim == -1 else ops.swapaxes(x[..., 0], 1, 2)
        case nn.Linear():
            return _with(layers.Dense(module.out_features), [module.weight.t(), module.bias], x)
        case nn.Embedding():
            return _with(layers.Embedding(*module.weight.shape), [module.weight], x)
        case nn.Conv1d() | nn.Conv2d():
            return _convolution(x, module)
        case nn.MaxPool1d():
            return layers.MaxPool1D(2)(x)
        case nn.MaxPool2d():
            return layers.MaxPool2D(2)(x)
        case nn.AvgPool2d():
            return layers.AveragePooling2D(2)(x)
        case nn.AdaptiveAvgPool2d():
            return layers.GlobalAveragePooling2D()(x)
        case nn.BatchNorm1d() | nn.BatchNorm2d():
            return layers.BatchNormalization(momentum=0.9, epsilon=module.eps)(x)
        case nn.LayerNorm():
            return _with(layers.LayerNormalization(epsilon=module.eps), [module.weight, module.bias], x)
        case nn.Dropout():
            return layers.Dropout(module.p)(x)
        case workloads.Recurrent():
            return _layer(_recurrent(x[..., 0], module.rnn), module.head)
        case workloads.TokenLSTM():
            return _layer(_recurrent(_layer(x, module.embed), module.rnn), module.head)
        case workloads.InvertedResidual():
            return x + _layer(x, module.layers)
        case workloads.Transformer():
            x = _layer(_plus(_layer(x[..., 0], module.embed), module.position), module.layers)
            return _layer(ops.mean(x, 1), module.head)
        case workloads.Causal():
            x = _layer(_plus(_layer(x, module.embed), module.position), module.layers)
            return _layer(ops.mean(x, 1) if module.pools else x, module.head)
        case workloads.CausalBlock():
            qkv = module.qkv.weight, module.qkv.bias
            x = x + _attention(_layer(x, module.norm), module.heads, *qkv, module.out, use_causal_mask=True)
            return x + _layer(x, module.mlp)
        case nn.TransformerEncoderLayer():
            own = module.self_attn
            attended = _attention(x, own.num_heads, own.in_proj_weight, own.in_proj_bias, own.out_proj, own.dropout)
            x = _layer(x + _layer(attended, module.dropout1), module.norm1)
            fed = _sequence(x, [module.linear1, nn.ReLU(), module.dropout, module.linear2, module.dropout2])
            return _layer(x + fed, module.norm2)
        case job_list.TextCNN():
            mask = ops.cast(x > 0, "float32")[..., None]
            features = ops.relu(_layer(_layer(x, module.embed) * mask, module.conv)) * mask
            return _layer(ops.max(features, 1), module.head)
    return layers.Activation(type(module).__name__.lower())(x)


class _Plus(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:])

    def call(self, x):
        return x + self.table


def _plus(x, table):
    return _with(_Plus(), [table], x)


def build(module, make_optimizer, x, steps_per_execution, dtype=None, metrics=None):
    """`x` are the inputs: an array, or BERT's two."""
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if dtype else "float32")
    if isinstance(x, np.ndarray):
        inputs = keras.Input(x.shape[1:], dtype=str(x.dtype))
        model = keras.Model(inputs, _layer(inputs, module))
    else:
        inputs = [keras.Input(each.shape[1:], dtype="int32") for each in x]
        model = keras.Model(inputs, _bert(*inputs, module))

    kind, settings = make_optimizer.func.__name__, dict(make_optimizer.keywords)
    settings |= {"Adam": {"epsilon": 1e-8}, "AdamW": {"epsilon": 1e-8, "weight_decay": 0.01}}.get(kind, {})
    optimizer = getattr(keras.optimizers, kind)(settings.pop("lr"), **settings)
    # Inside XLA's loop over several steps, convolutions on a CPU run some twenty times slower.
    convolves = any(isinstance(layer, (nn.Conv1d, nn.Conv2d)) for layer in module.modules())
    steps = 1 if convolves and jax.default_backend() == "cpu" else steps_per_execution
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=metrics, steps_per_execution=steps)
    return model
