"""`init(weights=...)` and `save_safetensors`, against `load_state_dict` and `from_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fstep
from tests.support import assert_matches, assert_same, batches, classify, mlp, torch_train, train

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}


def step_of(model, **options):
    return fstep.make_step(model, classify, fstep.sgd(0.1), **options)


def on_meta(make, *args, **kwargs):
    with torch.device("meta"):
        return make(*args, **kwargs)


def language_model(family="Llama", head="CausalLM", **options):
    import transformers

    more = {"Mixtral": {"num_local_experts": 11, "num_key_value_heads": 2}}.get(family, {})
    more |= {"d_ff": 8, "d_kv": 4} if family == "T5" else {"intermediate_size": 8}
    config = getattr(transformers, f"{family}Config")(**SIZES | more | options)
    return getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(config)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def all_tensors(model):
    return {k: x.detach() for k, x in [*model.named_parameters(), *model.named_buffers()]}


def held(state):
    return dict(state.params | state.frozen | state.buffers)


def normalized():
    model = mlp(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[2].weight
    return model


@pytest.fixture
def file(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "mlp.safetensors")
    return tmp_path / "mlp.safetensors"


def test_a_model_on_meta_trains_as_the_loaded_one_does(route, tmp_path):
    real, model, data = normalized(), on_meta(normalized), batches()
    save_file({k: x.clone() for k, x in real.state_dict().items()}, tmp_path / "any.safetensors")
    step = route(step_of(model))
    state = train(step, data, step.init(weights=tmp_path))
    sgd = lambda m: torch.optim.SGD(m.parameters(), 0.1)  # noqa: E731
    assert_matches(model, state, torch_train(real, classify, data, sgd))
    assert all(x.is_meta for x in all_tensors(model).values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_model_decides_on_dtype_and_layout(dtype, tmp_path):
    tensors = {k: x.to(dtype) for k, x in nn.Conv2d(2, 3, 2).state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    for source in (str(tmp_path), tensors):
        state = step_of(model).init(weights=source)
        assert_same(held(state), {k: x.float() for k, x in tensors.items()})
        assert state.params["weight"].stride() == model.weight.stride()


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Llama", "CausalLM", {"tie_word_embeddings": True}),
        ("GPT2", "CausalLM", {}),
        ("Mixtral", "CausalLM", {}),
        ("Bert", "MaskedLM", {}),
        ("T5", "Seq2SeqLM", {}),
        (
            "Marian",
            "Seq2SeqLM",
            {"decoder_layers": 1, "pad_token_id": 0, "decoder_start_token_id": 0},
        ),
    ],
)
def test_weights_come_from_transformers_and_go_back(family, head, options, tmp_path):
    real = language_model(family, head, **options)
    real.save_pretrained(tmp_path / "in", max_shard_size=4000)
    model = on_meta(language_model, family, head, **options)
    state = step_of(model).init(weights=tmp_path / "in")
    assert_same(held(state), all_tensors(real))

    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.safetensors").write_text("An earlier export.")
    fstep.save_safetensors(model, state, tmp_path / "out")
    back, report = type(real).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(all_tensors(back), all_tensors(real))


def test_an_old_file_of_another_task_gives_a_classifier_its_base(tmp_path):
    real = language_model("Bert", "PreTraining")
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.clone()
        for key, x in real.state_dict().items()
    }
    save_file(old | {"bert.embeddings.position_ids": torch.arange(3)}, tmp_path / "a.safetensors")
    step = step_of(on_meta(language_model, "Bert", "SequenceClassification", num_labels=50))
    with pytest.raises(ValueError, match=r"lacks classifier\.weight, classifier\.bias\."):
        step.init(weights=tmp_path)
    before = torch.get_rng_state()
    first, again, other = (step.init(n, weights=tmp_path, new="classifier.*") for n in (0, 0, 1))
    assert torch.equal(before, torch.get_rng_state())
    assert_same(first, again)
    tensors = held(first)
    weight, bias = tensors.pop("classifier.weight"), tensors.pop("classifier.bias")
    assert_same(tensors, {f"bert.{k}": x for k, x in all_tensors(real.bert).items()})
    assert weight.std() == pytest.approx(real.config.initializer_range, rel=0.1)
    assert not bias.any()
    assert not torch.equal(weight, other.params["classifier.weight"])


def test_a_base_model_fills_a_larger_one_and_a_wrapper(tmp_path):
    real = language_model("GPT2", None)
    real.save_pretrained(tmp_path)
    state = step_of(on_meta(language_model, "GPT2")).init(weights=tmp_path)
    assert_same(held(state), {f"transformer.{k}": x for k, x in all_tensors(real).items()})
    wrapper = nn.ModuleDict({"a": on_meta(language_model, "GPT2", None), "b": nn.Linear(2, 2)})
    state = step_of(wrapper).init(weights=tmp_path, new="b.*")
    assert_same(held(state), all_tensors(nn.ModuleDict({"a": real, "b": wrapper["b"]})))
    with pytest.raises(ValueError, match=r"no place for h\.1\.attn"):
        step_of(on_meta(language_model, "GPT2", num_hidden_layers=1)).init(weights=tmp_path)


def test_adapters_start_as_peft_starts_them(tmp_path):
    real, tokens = language_model(), torch.randint(30, (2, 5))
    real.save_pretrained(tmp_path / "base")
    options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
    model = with_lora(on_meta(language_model), **options)
    state = step_of(model).init(weights=tmp_path / "base")
    with fstep.bind(model, state):
        assert torch.equal(model(tokens).logits, real(tokens).logits)
    expected = all_tensors(with_lora(real, **options))
    for name, param in state.params.items():
        assert param.std() == pytest.approx(expected[name].std(), rel=0.5)
    fstep.save_safetensors(model, state, tmp_path / "both")
    assert_same(held(step_of(model).init(1, weights=tmp_path / "both")), held(state))
    with pytest.raises(ValueError, match=r"lora_magnitude_vector.* from the base"):
        step_of(with_lora(on_meta(language_model), use_dora=True)).init(weights=tmp_path / "base")
    with pytest.raises(ValueError, match=r"lora_A.* from the base"):
        step_of(with_lora(language_model(), init_lora_weights="pissa")).init(
            weights=tmp_path / "base"
        )


class Frequencies(nn.Module):
    def __init__(self, base=10.0):
        super().__init__()
        self.register_buffer("table", base ** -torch.arange(4.0), persistent=False)


class WithItsArguments(Frequencies):
    def __init__(self, base=10.0, factor=1):
        super().__init__(base)
        self.base, self.factor = base * factor, factor


class WithAReset(Frequencies):
    def reset_parameters(self, entries=4):
        self.table[:entries] = 3.0 ** -torch.arange(float(entries))


class WithHalfAReset(WithAReset):
    def reset_parameters(self):
        super().reset_parameters(2)


@pytest.mark.parametrize("make", [WithItsArguments, WithAReset])
def test_a_buffer_that_the_file_lacks_is_made_again(make, file):
    state = step_of(on_meta(lambda: mlp().append(make(3.0)))).init(weights=file)
    assert torch.equal(state.buffers["3.table"], make(3.0).table)


@pytest.mark.parametrize("make", [Frequencies, WithHalfAReset, lambda x: WithItsArguments(x, 2)])
def test_a_buffer_that_cannot_be_known_is_an_error_with_a_fix(make, file):
    with pytest.raises(ValueError, match=r"no values for 3\.table.*params_on_meta"):
        step_of(on_meta(lambda: mlp().append(make(3.0)))).init(weights=file)
    with fstep.params_on_meta():
        model = mlp().append(make(3.0))
    assert model[0].weight.is_meta
    assert torch.equal(step_of(model).init(weights=file).buffers["3.table"], make(3.0).table)


def test_params_on_meta_keeps_ties():
    with fstep.params_on_meta():
        model, shared = normalized(), nn.Parameter(torch.ones(1))
        model.a = model.b = shared
    assert model[3].weight is model[2].weight
    assert model.a is model.b


def test_a_plain_tensor_on_meta_is_refused(file):
    model = on_meta(mlp)
    model[1].mask = torch.ones(2, device="meta")
    with pytest.raises(ValueError, match=r"1\.mask of the model is on the meta device"):
        step_of(model).init(weights=file)


def test_a_mismatch_names_every_kind_of_tensor(file):
    tensors, step = load_file(file), step_of(on_meta(mlp))
    wrong = {"0.weight": tensors["0.weight"].T, "2.bias": tensors["2.bias"].char()}
    wrong |= {"2.weight": tensors["2.weight"], "old.bias": tensors["0.bias"]}
    with pytest.raises(ValueError, match="do not match") as error:
        step.init(weights=wrong)
    for words in ("lacks 0.bias", "for old.bias", "[4, 8] and not", "transposed", "bias is int8"):
        assert words in str(error.value)
    older = {f"module.{key}": x for key, x in tensors.items()} | {"epoch": torch.ones(())}
    state = step.init(weights=older, rename=lambda key: key[7:] if key != "epoch" else None)
    assert_same(held(state), tensors)


def test_weights_that_only_the_model_ties_are_refused():
    untied = mlp(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(ValueError, match=r"2\.weight and 3\.weight differ in the file"):
        step_of(normalized()).init(weights=untied.state_dict())


def test_a_damaged_or_absent_file_is_named(file, tmp_path):
    step = step_of(on_meta(mlp))
    for content in (file.read_bytes()[:-1], b"", b"version https://git-lfs.github.com/spec/v1"):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"mlp\.safetensors is not a whole safetensors file"):
            step.init(weights=tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"only pytorch_model\.bin"):
        step.init(weights=tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"0.bias": "gone.safetensors"}}))
    with pytest.raises(FileNotFoundError, match=r"gone\.safetensors"):
        step.init(weights=tmp_path)
    index.write_text("{}")
    with pytest.raises(ValueError, match="is no index"):
        step.init(weights=tmp_path)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        step.init(weights=str(tmp_path / "typo"))


def test_a_name_is_looked_up_in_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    model, repository, commit = mlp(), tmp_path / "models--someone--mlp", "a" * 40
    fstep.save_safetensors(model, step_of(model).init(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert_same(held(step_of(on_meta(mlp)).init(weights="someone/mlp")), all_tensors(model))
    with pytest.raises(FileNotFoundError, match="'someone/else', and the Hugging Face Hub"):
        step_of(model).init(weights="someone/else")


def test_an_average_of_a_pytree_is_exported(tmp_path):
    model = {"a": {"w": torch.ones(3, 2).T}, "b": torch.ones(()), "empty": torch.ones(0, 2)}
    transform = fstep.chain(fstep.sgd(0.5), fstep.ema(0.5))
    step = fstep.make_step(model, lambda m, _: m["a"]["w"].sum() * m["b"], transform)
    state = train(step, [None] * 3)
    fstep.save_safetensors(model, state, tmp_path, weights="ema")
    assert_same(held(step.init(weights=tmp_path)), fstep.state_dict(model, state, weights="ema"))
