"""Models as people have them. Each case gives (model, loss function, a maker of batches)."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from tests.support import batch_of, classify, mlp


class Net(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.double()

    def forward(self, x):
        return self.function(self, x)


def two_layers(function, **members):
    return Net(function, a=nn.Linear(4, 8), b=nn.Linear(8, 3), **members), classify, batch_of


def tokens():
    return {"x": torch.randint(11, (6, 5)), "y": torch.randint(3, (6,))}


def images():
    return {"x": torch.randn(4, 2, 6, 6, dtype=torch.float64), "y": torch.randint(3, (4,))}


def batch_norm():
    return mlp(nn.BatchNorm1d(8)), classify, batch_of


def dropout():
    return mlp(nn.Dropout(0.5), nn.Tanh(), nn.Dropout(0.2)), classify, batch_of


def tied_weights():
    model = Net(lambda m, x: m.out(m.emb(x).mean(1)), emb=nn.Embedding(11, 4), out=nn.Linear(4, 11))
    model.out.weight = model.emb.weight
    return model, classify, tokens


def registered_twice():
    shared = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    return mlp(shared, nn.Tanh(), shared), classify, batch_of


def lstm():
    members = {"emb": nn.Embedding(11, 3), "rnn": nn.LSTM(3, 3, batch_first=True)}
    return Net(lambda m, x: m.rnn(m.emb(x[:, :3]))[1][0][-1], **members), classify, tokens


def stacked_rnns_with_dropout():
    def forward(m, x):
        outputs, (h, c) = m.lstm(m.emb(x[:, :2]))
        return m.gru(outputs.transpose(0, 1))[1][-1] + (h + c).sum(0)

    lstm = nn.LSTM(3, 3, 2, dropout=0.5, batch_first=True, bidirectional=True)
    return (
        Net(forward, emb=nn.Embedding(11, 3), lstm=lstm, gru=nn.GRU(6, 3, 3, dropout=0.3)),
        classify,
        tokens,
    )


def distributions():
    def loss(model, batch):
        policy = torch.distributions.Categorical(logits=model(batch["x"]))
        return -(policy.log_prob(policy.sample()) * batch["y"]).mean()

    return mlp(), loss, batch_of


def differentiable_input():
    def loss(model, x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    return mlp(), loss, lambda: batch_of()["x"].requires_grad_()


def buffer_chosen_and_then_written():
    def update(m, value):
        m.mean = torch.where(value > 0, value, m.mean)
        m.mean[0] = 7

    return _with_running_mean(update)


def packed_lstm():
    def batch():
        padded = torch.randn(4, 5, 2, dtype=torch.float64)
        packed = pack_padded_sequence(padded, [3, 5, 1, 2], batch_first=True, enforce_sorted=False)
        return {"x": packed, "y": torch.randint(3, (4,))}

    return Net(lambda m, x: m.rnn(x)[1][0][-1], rnn=nn.LSTM(2, 3)), classify, batch


def _checkpointed(inside, reentrant=False):
    def forward(m, x):
        return m.b(F.dropout(checkpoint(m.block, m.a(x), use_reentrant=reentrant), 0.1))

    return two_layers(forward, block=nn.Sequential(nn.Linear(8, 8), inside, nn.Linear(8, 8)))


def checkpointing():
    return _checkpointed(nn.Tanh())


def checkpointing_with_dropout():
    return _checkpointed(nn.Sequential(nn.Dropout(0.5), nn.Tanh()))


def reentrant_checkpointing():
    return _checkpointed(nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(8)), reentrant=True)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos()  # Not the derivative, on purpose.


def old_style_function():
    return two_layers(lambda m, x: m.b(Reverse.apply(m.a(x))))


@torch.library.custom_op("fstep_tests::noisy_sine", mutates_args=())
def noisy_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 0.1 * torch.rand_like(x)


noisy_sine.register_fake(torch.empty_like)
noisy_sine.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def custom_op():
    return two_layers(lambda m, x: m.b(noisy_sine(m.a(x))))


def spectral_norm():
    hooked = nn.utils.spectral_norm(nn.Linear(8, 8))
    return mlp(hooked, nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))), classify, batch_of


def sparse_embedding():
    embedding = nn.Embedding(11, 3, sparse=True, padding_idx=0)
    return Net(lambda m, x: m.emb(x).sum(1), emb=embedding), classify, tokens


def unused_and_frozen():
    model, *rest = two_layers(lambda m, x: m.b(m.a(x).tanh()), unused=nn.Linear(2, 2))
    model.a.weight.requires_grad_(False)
    return model, *rest


def gradient_penalty():
    def loss(model, batch):
        batch["x"].requires_grad_()
        value = classify(model, batch)
        (slope,) = torch.autograd.grad(value, batch["x"], create_graph=True)
        return value + 10 * slope.square().sum()

    return mlp(), loss, batch_of


def branching():
    def forward(m, x):
        return m.b(m.a(x)) if x[0, 0] > 0 else m.other(x)

    return two_layers(forward, other=nn.Linear(4, 3))


def _language_model(name, config, **options):
    import transformers

    config = getattr(transformers, config)(vocab_size=11, bos_token_id=1, eos_token_id=2, **options)

    def batch():
        ids = torch.randint(1, 11, (2, 6))
        mask = torch.arange(6) < torch.tensor([[6], [4]])
        labels = ids.masked_fill(~mask, -100)
        return transformers.BatchEncoding(
            {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
        )

    return getattr(transformers, name)(config).double(), lambda m, b: m(**b).loss, batch


_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def gpt2():
    return _language_model("GPT2LMHeadModel", "GPT2Config", n_embd=8, n_layer=1, n_head=2)


def llama():
    return _language_model("LlamaForCausalLM", "LlamaConfig", num_attention_heads=2, **_SIZES)


def bert():
    return _language_model("BertForMaskedLM", "BertConfig", num_attention_heads=2, **_SIZES)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return _language_model(
        "T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0, **sizes
    )


def convolutions():
    layers = [nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(3)]
    layers += [nn.ReLU(inplace=True), nn.MaxPool2d(3, 2), nn.Upsample(size=5, mode="bilinear")]
    layers += [nn.Dropout2d(0.3), nn.InstanceNorm2d(3, track_running_stats=True), nn.PReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    return model.to(memory_format=torch.channels_last), classify, images


def transformer_encoder():
    members = {"emb": nn.Embedding(11, 4), "layer": nn.TransformerEncoderLayer(4, 2, 8)}
    return Net(lambda m, x: m.layer(m.emb(x)).mean(1), **members), classify, tokens


def max_norm_embedding():
    return (
        Net(lambda m, x: m.emb(x).sum(1), emb=nn.Embedding(11, 3, max_norm=1.0)),
        classify,
        tokens,
    )


def embedding_bag():
    return Net(lambda m, x: m.bag(x), bag=nn.EmbeddingBag(11, 3, sparse=True)), classify, tokens


def _with_running_mean(update):
    def forward(m, x):
        update(m, 0.9 * m.mean + 0.1 * m.a(x).detach().mean(0))
        return m.b(m.a(x) - m.mean)

    return two_layers(forward, mean=nn.Buffer(torch.zeros(8)))


def buffer_assigned():
    return _with_running_mean(lambda m, value: setattr(m, "mean", value))


def buffer_data_assigned():
    return _with_running_mean(lambda m, value: setattr(m.mean, "data", value))


def weights_clamped_in_place():
    def forward(m, x):
        m.a.weight.data.clamp_(-0.2, 0.2)
        return m.b(m.a(x.mul_(2)))

    return two_layers(forward)


def lazy_cache():
    def forward(m, x):
        if m.table is None:
            m.table = torch.linspace(0, 1, 8, dtype=x.dtype, device=x.device)
        return m.b(m.a(x) * m.table)

    return two_layers(forward, table=None)


def boolean_mask():
    def loss(model, batch):
        keep = batch["y"] != 1
        return model(batch["x"])[keep].square().sum() / keep.sum().item()

    return mlp(), loss, lambda: batch_of() | {"y": torch.randperm(6) % torch.randint(2, 5, ())}


def cumulative_batch_norm():
    return mlp(nn.BatchNorm1d(8, momentum=None)), classify, batch_of


def other_random_draws():
    def forward(m, x):
        hidden = F.gumbel_softmax(m.a(x + torch.randn_like(x)))
        picks = torch.multinomial(hidden.detach(), 1)
        return m.b(hidden * hidden.gather(1, picks))[torch.randperm(x.shape[0])]

    return two_layers(forward)


def rrelu():
    return mlp(nn.RReLU()), classify, batch_of


ONE_GRAPH = [
    *(gpt2, llama, bert, convolutions, batch_norm, dropout, tied_weights, registered_twice, lstm),
    *(checkpointing, checkpointing_with_dropout, old_style_function, custom_op, spectral_norm),
    *(sparse_embedding, unused_and_frozen, gradient_penalty, boolean_mask),
]
ALSO_ONE_GRAPH = [
    *(t5, transformer_encoder, reentrant_checkpointing, max_norm_embedding, embedding_bag),
    *(buffer_assigned, weights_clamped_in_place, lazy_cache, other_random_draws, rrelu),
    *(stacked_rnns_with_dropout, packed_lstm, distributions, differentiable_input),
    buffer_chosen_and_then_written,
]
FALLING_BACK = [branching, buffer_data_assigned, cumulative_batch_norm]
