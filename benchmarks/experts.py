"""Mixtures of experts in an asset, with and without the pass that runs each expert on its own tokens, beside eager.

The hand-written layers have 8 experts, of which a token chooses 2. The models from transformers have one layer and
random weights. Llama 4 runs all of its experts on every token, and Qwen 3 sorts the tokens by expert itself.
"""

from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.harness import THREADS, print_header, scratch_folders
from benchmarks.racing import assert_close, race
from tests.helpers.experts import Mixture
from tracemark import Converter
from tracemark.huggingface import from_pretrained
from tracemark.passes.experts import routing
from tracemark.runtime import Model

WIDTH = 512
TOKENS = (1, 256)
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 64, "vocab_size": 1000, "intermediate_size": 1024}
MODELS = {
    "llama4_text": {"num_local_experts": 16, "num_experts_per_tok": 1, "use_qk_norm": False},
    "qwen3_moe": {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256},
}


def by_hand(form, _):
    module, sizes = Mixture(form, 8, WIDTH, 4 * WIDTH), ({0: "batch", 1: "length"},)
    converter = Converter().add_pytorch_module(module, (torch.randn(2, 3, WIDTH),), dynamic_shapes=sizes)
    return converter, module, lambda tokens: (torch.randn(1, tokens, WIDTH),)


def pretrained(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **MODELS[kind])
    (model := transformers.AutoModelForCausalLM.from_config(config).eval()).save_pretrained(folder)
    return (
        from_pretrained(folder),
        lambda ids, mask: model(ids, attention_mask=mask, logits_to_keep=1).logits[:, -1],
        lambda tokens: (torch.randint(1000, (1, tokens)), torch.ones(1, tokens).long()),
    )


def run(model, inputs):
    return list(model.new_session().run(*inputs).values())


def main():
    print_header("Mixture", "Tokens", "Eager, ms", "Without the pass, ms", "With it, ms", "Speed-up")
    for name, folder in scratch_folders(__doc__, ["summed", "stacked", "einsum", *MODELS]):
        converter, eager, make_inputs = (pretrained if name in MODELS else by_hand)(name, folder)
        (program := converter.convert(check=False)).save_asset(folder / "with.tmk")
        with mock.patch.object(routing, "_LEAST_WEIGHTS", 2**62):
            program.save_asset(folder / "without.tmk")
        models = {way: Model.open(folder / f"{way}.tmk", threads=THREADS) for way in ("without", "with")}
        for tokens in TOKENS:
            inputs = make_inputs(tokens)
            with torch.no_grad():
                assert_close(run(models["with"], inputs), [np.asarray(eager(*inputs))])
                ours = {way: partial(run, model, inputs) for way, model in models.items()}
                times = race({"eager": partial(eager, *inputs), **ours})
            figures = " | ".join(f"{time * 1000:.2f}" for time in times.values())
            print(f"| {name} | {tokens} | {figures} | {times['without'] / times['with']:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
