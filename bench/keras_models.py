"""The workloads in Keras, layer for layer."""

import keras
import torch
from keras import layers, ops
from torch import nn

from bench import workloads


def _layer(x, module):
    match module:
        case nn.Sequential():
            for each in module:
                x = _layer(x, each)
            return x
        case nn.Flatten():
            return layers.Flatten()(x) if module.end_dim == -1 else ops.swapaxes(x[..., 0], 1, 2)
        case nn.Linear():
            return layers.Dense(module.out_features)(x)
        case nn.Conv1d() | nn.Conv2d():
            return getattr(layers, f"Conv{len(module.kernel_size)}D")(
                module.out_channels, module.kernel_size, padding="same"
            )(x)
        case nn.MaxPool1d():
            return layers.MaxPool1D(2)(x)
        case nn.MaxPool2d():
            return layers.MaxPool2D(2)(x)
        case nn.BatchNorm2d():
            return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        case nn.AdaptiveAvgPool2d():
            return layers.GlobalAveragePooling2D()(x)
        case nn.Dropout():
            return layers.Dropout(module.p)(x)
        case workloads.Recurrent():
            return _layer(getattr(layers, type(module.rnn).__name__)(module.rnn.hidden_size)(x[..., 0]), module.head)
        case workloads.Transformer():
            return _layer(ops.mean(_layer(_Position()(_layer(x[..., 0], module.embed)), module.layers), 1), module.head)
        case nn.TransformerEncoderLayer():
            attention = module.self_attn
            attended = layers.MultiHeadAttention(attention.num_heads, attention.head_dim, dropout=attention.dropout)(
                x, x
            )
            x = layers.LayerNormalization(epsilon=1e-5)(x + _layer(attended, module.dropout1))
            fed = _layer(x, nn.Sequential(module.linear1, nn.ReLU(), module.dropout, module.linear2, module.dropout2))
            return layers.LayerNormalization(epsilon=1e-5)(x + fed)
    return layers.Activation(type(module).__name__.lower())(x)


class _Position(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], keras.initializers.RandomNormal(stddev=0.02))

    def call(self, x):
        return x + self.table


def build(workload, steps_per_execution, dtype):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if dtype else "float32")
    images = keras.Input((28, 28, 1))
    model, settings = keras.Model(images, _layer(images, workload.build())), dict(workload.optimizer.keywords)
    kind = "RMSprop" if workload.optimizer.func is torch.optim.RMSprop else workload.optimizer.func.__name__
    optimizer = getattr(keras.optimizers, kind)(settings.pop("lr"), **settings)
    model.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), steps_per_execution=steps_per_execution
    )
    return model
