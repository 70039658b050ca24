import torch

from tracemark.ir import interpreter
from tracemark.ir.text import parse_module


def test_a_sum_of_sizes_may_come_before_its_terms():
    (graph,) = parse_module("""
@size("past", 0, inf, 2)
@size("new", 0, inf, 2)
def main(mask: float32[past + new], old: float32[past], x: float32[new]):
    t0 = concat(old, x, axis=0)
    t1 = mul(t0, mask)
    return {"output": t1}
""").graphs()
    (result,) = interpreter.run(graph, [torch.tensor([1.0, 0, 2]), torch.ones(2), torch.ones(1)])
    assert result.tolist() == [1, 0, 2]
