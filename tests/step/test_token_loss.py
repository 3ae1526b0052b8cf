"""In microbatches with uneven token counts, against plain torch on the whole batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.step.test_pretrained import language_model, with_lora
from tests.support import assert_matches, torch_train, train


def padded(lengths=(7, 6, 0, 0, 2, 3)):
    """The second of three microbatches has no label at all."""
    tokens = torch.randint(3, 30, (len(lengths), 7))
    is_label = torch.arange(7) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens, "labels": tokens.where(is_label, -100)}


def prompted():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(language_model(), config)


BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
MODELS = {
    "causal": language_model,
    "causal without a shift": lambda: language_model("Bart", **BART),
    "masked": lambda: language_model("Bert", "MaskedLM"),
    "seq2seq": lambda: language_model("T5", "Seq2SeqLM", decoder_start_token_id=0),
    "LoRA": lambda: with_lora(language_model(), task_type="CAUSAL_LM", init_lora_weights=False),
    "prompt tuning": prompted,
}


def assert_like_the_whole_batch(model, batch, route=lambda step: step):
    model = model.double().eval()
    options = {"microbatches": 3, "allow_eval_mode": True}
    step = route(fstep.make_step(model, fstep.token_loss, fstep.sgd(1.0), **options))
    state, metrics = step(step.init(), batch)
    loss_fn = lambda model, batch: model(**batch).loss  # noqa: E731
    reference = torch_train(model, loss_fn, [batch], lambda m: torch.optim.SGD(m.parameters(), 1))
    assert_matches(model, state, reference, 1e-6)
    assert float(metrics["loss"]) == pytest.approx(loss_fn(model, batch).item())
    return metrics


@pytest.mark.parametrize("name", MODELS)
def test_microbatches_give_the_gradient_of_the_whole_batch(name):
    metrics = assert_like_the_whole_batch(MODELS[name](), padded())
    assert float(metrics["tokens"]) == (14 if name in ("causal", "LoRA") else 18)


def test_it_compiles_whole(without_inductor):
    compiled = lambda step: fstep.compile(step, fullgraph=True)  # noqa: E731
    assert_like_the_whole_batch(language_model(), padded(), compiled)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rows = nn.Embedding(30, 30), nn.Embedding(30, 2)

    def forward(self, input_ids, labels):
        from transformers.modeling_outputs import MaskedLMOutput

        loss = F.cross_entropy(self.words(input_ids).mT, labels)
        scores, weight = self.rows(input_ids[:, 0]).log_softmax(1), torch.tensor([1.0, 3.0])
        loss += 0.3 * F.nll_loss(scores, input_ids[:, 1] % 2, weight.double())
        return MaskedLMOutput(loss=loss)


def test_each_cross_entropy_has_its_own_count(route):
    assert_like_the_whole_batch(TwoHeads(), padded(), route)


def test_a_cross_entropy_that_the_model_reduces_is_refused():
    class Summing(TwoHeads):
        def forward(self, input_ids, labels):
            total = F.cross_entropy(self.words(input_ids).mT, labels, reduction="sum")
            return {"loss": super().forward(input_ids, labels).loss + total}

    with pytest.raises(ValueError, match="cannot tell its count"):
        train(fstep.make_step(Summing().double(), fstep.token_loss, fstep.sgd()), [padded()])


def test_a_routers_loss_is_kept():
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, batch = language_model("Mixtral", **options), padded((7, 7, 3, 2))
    parts = [{key: x[rows] for key, x in batch.items()} for rows in (slice(2), slice(2, 4))]
    step = fstep.make_step(model, fstep.token_loss, fstep.sgd(1.0), microbatches=2)

    def loss_fn(model, _):
        return (12 * model(**parts[0]).loss + 3 * model(**parts[1]).loss) / 15

    reference = torch_train(model, loss_fn, [batch], lambda m: torch.optim.SGD(m.parameters(), 1))
    assert_matches(model, train(step, [batch]), reference, 1e-5)


def test_what_it_cannot_count_is_refused():
    step, batch = fstep.make_step(language_model(), fstep.token_loss, fstep.sgd()), padded()
    with pytest.raises(ValueError, match="Put `labels` into the batch"):
        train(step, [{"input_ids": batch["input_ids"]}])
    with pytest.raises(ValueError, match="computed none"):
        train(step, [batch | {"num_items_in_batch": 14}])
    with pytest.raises(TypeError, match="must be a dict"):
        train(step, [batch["input_ids"]])
