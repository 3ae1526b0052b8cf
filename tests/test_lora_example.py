"""`examples/lora.py` on a tiny GPT-2, with a token for each character."""

import string

import pytest
import torch
from safetensors.torch import load_file

from tests.parallel.ranks import linux_only, torchrun
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("without_inductor")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("base")
    vocabulary = {token: n for n, token in enumerate(["<end>", *string.printable])}
    characters = Tokenizer(models.BPE(vocabulary, []))
    PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>").save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": len(vocabulary)}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    torch.manual_seed(0)
    config = GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@linux_only
def test_two_ranks_save_the_adapter_of_one_and_peft_opens_it(base, tmp_path):
    import peft
    from transformers import AutoTokenizer

    from examples import lora

    arguments = ["--model", str(base), "--steps", "10", "--out"]
    scores = lora.main([*arguments, str(tmp_path / "one")])
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "one/adapter")
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<end>")
    batch = lora.collate(tokenizer, lora.dates(4064)[:64])
    assert model(**batch).loss.item() == pytest.approx(scores["eval/loss"], rel=1e-5)
    with model.disable_adapter():
        assert model(**batch).loss.item() > scores["eval/loss"] + 0.01

    torchrun(lora.__file__, "--eager", *arguments, str(tmp_path / "two"))
    one, two = (
        load_file(tmp_path / n / "adapter/adapter_model.safetensors") for n in ("one", "two")
    )
    assert_close(two, one, 1e-4)
