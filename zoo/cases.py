"""Small models and set-ups from other people's packages. Each function builds one, with random weights and data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

ROWS, BATCHES = 8, 3
MOMENTUM = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-3)
CASES: dict[str, Callable[[], "Case"]] = {}


@dataclass
class Case:
    model: nn.Module
    batch: Callable[[], Any]
    criterion: Any = None  # of (output, target)
    objective: Any = None  # of (model, batch). With neither, the model returns its loss
    optimizer: Callable[..., Any] = MOMENTUM
    draws: bool = False  # it draws random numbers even with its dropout off


def case(build):
    CASES[build.__name__.replace("_", "-")] = build
    return build


def ids(length=12, words=50):
    return torch.randint(3, words, (ROWS, length))


def labels(classes=5):
    return torch.randint(classes, (ROWS,))


def images(size=32):
    return torch.randn(ROWS, 3, size, size)


def table():
    return torch.randn(4 * ROWS, 16), torch.randint(5, (4 * ROWS,))


def dense():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 5))


# transformers and peft

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def hugging_face(name, config, **settings):
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, name)(getattr(transformers, f"{config}Config")(**settings))


def next_tokens():
    tokens = ids()
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < 0.2, -100)}


def sentences():
    return {"input_ids": ids(), "labels": labels(2)}


@case
def bert():
    return Case(hugging_face("BertForSequenceClassification", "Bert", **TEXT), sentences, optimizer=ADAMW)


@case
def roberta_masked():
    return Case(hugging_face("RobertaForMaskedLM", "Roberta", **TEXT), next_tokens)


@case
def gpt2():
    settings = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return Case(hugging_face("GPT2LMHeadModel", "GPT2", **settings), next_tokens, optimizer=ADAMW)


@case
def llama():
    return Case(hugging_face("LlamaForCausalLM", "Llama", **TEXT, num_key_value_heads=1), next_tokens)


@case
def t5():
    settings = {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = hugging_face("T5ForConditionalGeneration", "T5", **settings, decoder_start_token_id=0)
    return Case(model, lambda: {"input_ids": ids(), "labels": ids(7)})


@case
def vit():
    model = hugging_face("ViTForImageClassification", "ViT", **TEXT, image_size=32, patch_size=8, num_labels=5)
    return Case(model, lambda: {"pixel_values": images(), "labels": labels()})


@case
def segformer():
    settings = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16]}
    settings |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    model = hugging_face(
        "SegformerForSemanticSegmentation", "Segformer", **settings, decoder_hidden_size=16, drop_path_rate=0.0
    )
    return Case(model, lambda: {"pixel_values": images(), "labels": torch.randint(2, (ROWS, 32, 32))})


def adapted(kind, **settings):
    import peft

    model = hugging_face("BertForSequenceClassification", "Bert", **TEXT).eval()
    return Case(peft.get_peft_model(model, getattr(peft, kind)(task_type="SEQ_CLS", **settings)), sentences)


CASES["peft-lora"] = partial(adapted, "LoraConfig", lora_dropout=0.1)
CASES["peft-dora"] = partial(adapted, "LoraConfig", use_dora=True)
CASES["peft-ia3"] = partial(adapted, "IA3Config")


# timm and torchvision


def from_timm(name, size=32, optimizer=MOMENTUM, **settings):
    import timm

    model = timm.create_model(name, num_classes=5, **settings)
    return Case(model, lambda: (images(size), labels()), F.cross_entropy, optimizer=optimizer)


SLOW = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
CASES["timm-resnet"] = partial(from_timm, "test_resnet", 64, SLOW)
CASES["timm-efficientnet"] = partial(from_timm, "test_efficientnet", 64, SLOW)
CASES["timm-convnext"] = partial(from_timm, "test_convnext", 64, ADAMW)
CASES["timm-nfnet"] = partial(from_timm, "test_nfnet", 64)
CASES["timm-vit"] = partial(from_timm, "test_vit", img_size=32, depth=1)
CASES["timm-byobnet"] = partial(from_timm, "test_byobnet", 64, SLOW)


@case
def torchvision_focal():
    from torchvision.ops import SqueezeExcitation, sigmoid_focal_loss

    layers = nn.Conv2d(3, 16, 3), SqueezeExcitation(16, 4), nn.AvgPool2d(3, 2, ceil_mode=True), nn.Conv2d(16, 1, 1)
    masks = lambda: (images(), (torch.rand(ROWS, 1, 15, 15) < 0.2).float())  # noqa: E731
    return Case(nn.Sequential(*layers), masks, partial(sigmoid_focal_loss, reduction="mean"))


# diffusers

BLOCKS = {"block_out_channels": (16,), "layers_per_block": 1, "norm_num_groups": 4}


@case
def diffusers_unet():
    from diffusers import UNet2DModel

    model = UNet2DModel(16, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **BLOCKS)
    batch = lambda: (images(16), torch.randint(1000, (ROWS,)), images(16))  # noqa: E731
    return Case(model, batch, objective=lambda model, b: F.mse_loss(model(b[0], b[1]).sample, b[2]))


@case
def diffusers_vae():
    from diffusers import AutoencoderKL

    def bound(model, x):
        posterior = model.encode(x).latent_dist
        return F.mse_loss(model.decode(posterior.sample()).sample, x) + 1e-3 * posterior.kl().mean()

    model = AutoencoderKL(**BLOCKS, mid_block_add_attention=False)
    return Case(model, partial(images, 16), objective=bound, draws=True)


# PyTorch Geometric


def graph_net(kind, **settings):
    from torch_geometric.nn import models

    def graph():
        return torch.randn(40, 16), torch.randint(40, (2, 150)), torch.randint(5, (40,))

    return Case(getattr(models, kind)(16, 32, 2, 5, **settings), graph, F.cross_entropy)


CASES["pyg-gcn"] = partial(graph_net, "GCN", add_self_loops=False)
CASES["pyg-sage"] = partial(graph_net, "GraphSAGE", dropout=0.1)
CASES["pyg-gat"] = partial(graph_net, "GAT", heads=2, add_self_loops=False)
CASES["pyg-gin"] = partial(graph_net, "GIN", norm="batch_norm")


@case
def pyg_batches():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import global_mean_pool, models

    def graphs():
        each = [Data(torch.randn(n, 16), torch.randint(n, (2, 3 * n)), y=labels()[:1]) for n in range(4, 4 + ROWS)]
        return Batch.from_data_list(each)

    def loss(model, batch):
        return F.cross_entropy(global_mean_pool(model(batch.x, batch.edge_index), batch.batch), batch.y)

    return Case(models.GCN(16, 32, 2, 5), graphs, objective=loss)


# Metric learning


def metric_loss(kind, *arguments):
    from pytorch_metric_learning import losses

    return Case(dense(), table, getattr(losses, kind)(*arguments))


CASES["triplet"] = partial(metric_loss, "TripletMarginLoss")
CASES["supcon"] = partial(metric_loss, "SupConLoss")
CASES["arcface"] = partial(metric_loss, "ArcFaceLoss", 5, 5)
CASES["proxy-anchor"] = partial(metric_loss, "ProxyAnchorLoss", 5, 5)


@case
def cross_batch_memory():
    from pytorch_metric_learning import losses

    return Case(dense(), table, losses.CrossBatchMemory(losses.ContrastiveLoss(), 5, memory_size=64))


# Optimizers


def optimized(package, kind, **settings):
    make = partial(getattr(__import__(package), kind), **settings)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5))
    return Case(model, table, F.cross_entropy, optimizer=make)


CASES["lion"] = partial(optimized, "lion_pytorch", "Lion", lr=1e-3)
CASES["schedule-free"] = partial(optimized, "schedulefree", "AdamWScheduleFree", lr=1e-2)
CASES["lamb"] = partial(optimized, "pytorch_optimizer", "Lamb", lr=1e-2)
CASES["ranger"] = partial(optimized, "pytorch_optimizer", "Ranger", lr=1e-2)


@case
def opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def private(parameters):
        return DPOptimizer(MOMENTUM(parameters), noise_multiplier=0, max_grad_norm=1.0, expected_batch_size=4 * ROWS)

    model = GradSampleModule(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5)))
    return Case(model, table, F.cross_entropy, optimizer=private)
