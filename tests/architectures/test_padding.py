import pytest
import torch

from tests.architectures.transformers_zoo import ARCHITECTURES, tokens
from tests.helpers.needs import swept_except
from tests.helpers.parity import assert_program_matches, convert

NAMES = """bert roberta distilbert albert electra deberta deberta-v2 mpnet xlm-roberta ernie roformer modernbert
gpt2 gptj gpt_neox opt bloom falcon llama mistral qwen2 qwen3 gemma gemma2 phi3 mpt"""
UNPROVED = {
    "gemma2": "a finite bias needs a key that each query sees, and a sliding window hides the first",
    "mpt": "its bias is cut from the end of a table, so it depends on the padded length",
}


class Pooled(torch.nn.Module):
    """Gives the first and the last real token of each row, as classifiers and embedding models read them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        hidden = self.model(ids, mask)
        return hidden[:, 0], hidden[torch.arange(ids.shape[0]), mask.sum(1) - 1]


@pytest.mark.filterwarnings("ignore:the converted model does not take every size")
@pytest.mark.parametrize("name", swept_except(NAMES.split(), ["roberta"]))
def test_padding_is_skipped_where_it_is_proved_not_to_matter(name):
    module = Pooled(ARCHITECTURES[name]()[0]).requires_grad_(False)
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.05)
    program = convert(module, tuple(tokens(2, 7).values()), [(0, 1)] * 2)
    padding = program._module.entry_points["main"].rows.padding
    assert (padding and padding.mask) == (None if name in UNPROVED else "mask")
    ids, mask = tokens(4, 20).values()
    mask[2, 1:], mask[3, :3] = 0, 0
    assert_program_matches(program, module, [(ids, mask)], rtol=1e-3, atol=1e-4)
