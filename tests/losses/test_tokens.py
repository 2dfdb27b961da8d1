"""Hugging Face models: their own loss shows which label each logit is for."""

import math

import pytest
import torch
import transformers as hf
from support import trainer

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
