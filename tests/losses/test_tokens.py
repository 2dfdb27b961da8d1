"""Hugging Face models: their own loss shows which label each logit is for."""

import copy
import math

import peft
import pytest
import torch
import transformers as hf
from support import assert_same, sgd, trainer
from torch import nn

import canter

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
BART = {"vocab_size": 20, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)),
    "bart": lambda: hf.BartForCausalLM(hf.BartConfig(**BART)),
    "llava": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**SMALL), text_config=hf.LlamaConfig(**SMALL))
    ),
    "gemma 3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(
            text_config=hf.Gemma3TextConfig(**SMALL, num_key_value_heads=2, head_dim=8),
            vision_config=hf.SiglipVisionConfig(**SMALL),
        )
    ),
}
IDS = (torch.arange(8) + torch.arange(8)[:, None]) % 16 + 2


@pytest.mark.parametrize(("name", "compile"), [*((name, False) for name in MODELS), ("llama", True)])
def test_perplexity_is_the_exponential_of_the_loss(name, compile):
    model, data = MODELS[name](), {"input_ids": IDS, "labels": IDS}
    options = {"metrics": {"p": canter.metrics.Perplexity()}, "compile": compile}
    history = trainer(model, None, torch.optim.Adam(model.parameters(), 0.02), **options).fit(
        data, data, epochs=12, batch_size=8
    )
    for side in ("train", "val"):
        assert history[f"{side}/p"] == pytest.approx([math.exp(loss) for loss in history[f"{side}/loss"]], rel=1e-4)


def test_a_loss_that_is_no_cross_entropy_of_the_labels_gives_no_figure():
    model = MODELS["llama"]()
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.raises(ValueError, match="cannot tell which label"):
        trainer(model, None, metrics={"a": canter.metrics.Accuracy()}).evaluate({"input_ids": IDS, "labels": IDS})


def test_a_classifier_that_settles_its_problem_type_in_its_first_call_compiles():
    model = hf.BertForSequenceClassification(hf.BertConfig(**SMALL))
    fitted = trainer(model, None, metrics={"a": canter.metrics.Accuracy()}, compile=True)
    assert 0 <= fitted.fit({"input_ids": IDS, "labels": IDS[:, 0] % 2}, epochs=1, batch_size=4)["train/a"][0] <= 1


@pytest.mark.parametrize("stream", [False, True])
def test_predictions_leave_out_a_language_models_cache(compile, stream, builds):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2)).eval()
    ids = torch.randint(11, (80, 6))
    found = canter.Trainer(model, compile=compile).predict({"input_ids": ids}, 2, stream=stream)
    outputs = list(found) if stream else [found]
    assert all(list(output) == ["logits"] for output in outputs)
    torch.testing.assert_close(torch.cat([output.logits for output in outputs]), model(ids).logits)
    assert bool(builds) == (compile is True)


def prompt_tuned():
    labels = IDS.clone()
    labels[:4, 2:] = -100
    model = peft.get_peft_model(MODELS["llama"](), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    return model, {"input_ids": IDS, "labels": labels}


def segmenter():
    blocks = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1], "mlp_ratios": [1]}
    config = hf.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, num_labels=3, **blocks)
    labels = torch.randint(3, (8, 16, 16))
    labels[:4, 2:] = config.semantic_loss_ignore_index
    return hf.SegformerForSemanticSegmentation(config), {"pixel_values": torch.randn(8, 3, 16, 16), "labels": labels}


def transcriber():
    sizes = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **sizes, ctc_loss_reduction="sum"))
    return model, {"input_values": torch.randn(8, 40), "labels": IDS}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert, self.head = hf.BertModel(hf.BertConfig(**SMALL), add_pooling_layer=False), nn.Linear(16, 3)
        self.register_buffer("weight", torch.tensor([0.1, 1, 5]))

    def forward(self, input_ids, labels):
        logits = self.head(sum(self.bert(input_ids, output_hidden_states=True).hidden_states))
        return {"loss": nn.CrossEntropyLoss(self.weight)(logits.view(-1, 3), labels.view(-1)), "logits": logits}


def with_class_weights():
    labels = IDS % 3
    labels[:4] = 0  # the weights do not show in the first batch's loss
    return Tagger(), {"input_ids": IDS, "labels": labels}


class BareLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = MODELS["llama"]()

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels).loss


def wrapped():
    return BareLoss(), prompt_tuned()[1]


@pytest.mark.parametrize(
    ("make", "compile"),
    [
        *((make, False) for make in (prompt_tuned, segmenter, transcriber, with_class_weights, wrapped)),
        *((make, "traced") for make in (segmenter, transcriber, with_class_weights)),
    ],
)
def test_the_torch_loss_that_a_model_calls_gives_the_count(make, compile):
    model, data = make()
    for module in model.modules():  # so that it trains without dropout, and with no statistics of a batch
        module.train = lambda mode=True, module=module: module
        module.training = False
    twin = copy.deepcopy(model)
    fitted = trainer(model, None, accumulate=2, compile=compile)
    history = fitted.fit(data, epochs=3, batch_size=4, shuffle=False)
    for reported in history["train/loss"]:
        twin.zero_grad()
        (loss := twin(**data) if make is wrapped else twin(**data)["loss"]).backward()
        sgd(twin).step()
        assert reported == pytest.approx(loss.item() / (8 if make is transcriber else 1), rel=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-3)
    assert fitted.evaluate(data, 1)["loss"] == pytest.approx(fitted.evaluate(data, 8)["loss"], rel=1e-5)


def test_an_export_takes_no_labels_unless_they_are_named(tmp_path):
    model, data = MODELS["llama"]().eval(), {"input_ids": IDS, "labels": IDS}
    canter.Trainer(model).export(tmp_path / "bare.pt2", data)
    found = torch.export.load(tmp_path / "bare.pt2").module()(input_ids=IDS)
    torch.testing.assert_close(found, {"logits": model(IDS).logits})
    canter.Trainer(model).export(tmp_path / "named.pt2", data, inputs=list(data))
    assert "loss" in torch.export.load(tmp_path / "named.pt2").module()(**data)


def test_a_question_with_no_answer_adds_nothing():
    model, places = hf.BertForQuestionAnswering(hf.BertConfig(**SMALL)).eval(), torch.tensor([99, 99, 1, 2, 3, 4, 5, 6])
    data = {"input_ids": IDS, "start_positions": places, "end_positions": places}
    assert trainer(model, None).evaluate(data, 1)["loss"] == pytest.approx(model(**data).loss.item())


def test_a_model_that_installs_hooks_in_its_first_call_resumes(tmp_path):
    def run(path, epochs):
        torch.manual_seed(0)
        model, data = with_class_weights()
        fitted = trainer(model, None, run_dir=path)
        fitted.fit(data, epochs=epochs, batch_size=4)
        return fitted

    run(tmp_path, 1)
    assert_same(run(tmp_path, 2), run(None, 2))
