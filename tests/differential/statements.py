"""The statements that a generated `forward` is made of.

`$a` and `$b` stand for earlier tensors, `$v` for a new one, and `{p|q}` for a choice. `n` and `m` are the numbers of
rows of the two inputs. A statement that eager rejects is left out, so none needs to suit every operand. None may have a
result that torch leaves unspecified: there are no ties to break, signs of zero to see, or NaNs to cast to integers.
"""

VIEWS = """
$v = $a.transpose(0, -1)
$v = $a.{unsqueeze(0)|unsqueeze(-1)|squeeze()|squeeze(0)|detach()|flatten()|contiguous()}
$v = $a[{0|-1|1}]
$v = $a[..., {0|-1|:1|1:|::2|1:3}]
$v = $a[{1:|:-1|:2|-2:|::2|1::3|:1|n // 2 :|: m|-m:|:0}]
$v = $a.{reshape|view}({-1|-1, 2|2, -1|1, -1})
$v = $a.transpose(0, -1).{reshape(-1)|contiguous()}
$v = $a.diagonal({0|1|-1}, 0, -1)
$v = $a.{expand|broadcast_to}(({2|1|n}, *$a.shape))
$v = $a.unfold({0|-1}, 2, {1|2|3})
$v = $a.{chunk(2, -1)|chunk(2)|split(3, -1)|unbind(-1)|tensor_split(2)}[{0|-1}]
$v = $a.narrow(0, {0|1|-1}, {1|0|n - 1})
$v = $a.to(torch.{float32|float64|float16})
"""

ARITHMETIC = """
$v = $a {+|-|*} $b
$v = $a {+|-|*} {0|1|2|0.5|1.0|-3|n|(n - m)}
$v = $a / {2|3|($b.abs() + 1)|$b.abs()|max(n, 1)}
$v = $a {//|%} {2|-3}
$v = $a {>|<=|==|!=} {$b|0|1}
$v = torch.{maximum|minimum|fmax}($a, $b)
$v = torch.where($a > 0, {$a|$b|1}, {$b|0|0.5})
$v = $a.masked_fill($b > 0, {0|2|float("-inf")})
$v = $a.{abs|neg|relu|sign|square|floor|round|clone|isnan|isfinite}()
$v = $a.{tanh|sigmoid|sqrt|log1p|erf|sin}()
$v = $a.clamp({-1, 2|min=0|max=0.5})
$v = $a.clamp(-9, 9).{exp()|pow(3)}
$v = F.{gelu|silu|softplus|leaky_relu|hardswish}($a)
$v = $a.nan_to_num(0, 1, -1).clamp(-99, 99).to(torch.{int64|int32|int8})
$v = $a.bool()
$v = torch.div($a, {2|-3|$b.abs() + 1}, rounding_mode={"floor"|"trunc"|None})
$v = {torch.lerp($a, $b, 0.25)|torch.addcmul($a, $a, $b)|torch.logaddexp($a, $b)|$a.abs() ** 0.5}
$v = $a.{index_select(0, torch.tensor([1, 0]))|gather(-1, ($a > 0).long())|repeat(2, 1)}
$v = F.embedding(($a > 0).long(), self.linear.weight)
$v = F.conv1d($a.T, self.linear.weight[..., None].expand(4, 4, {1|3}), stride={1|2}, padding={0|1}).T
$v = F.interpolate($a.T[None], {size=3|scale_factor=2}, mode="nearest")[0].T
$v = $a {&|^} $b
$v = torch.{cat|stack}([$a, $b], {0|-1})
$v = $a.{flip(0)|flip(-1)|roll(1, 0)|roll(n, -1)|tril()|triu(1)|diff(dim=0)|repeat_interleave(2, 0)}
$v = F.pad($a, ({1, 0|0, 2|-1, 1|0, 0, 1, 1|0, 0, 0, n % 2}))
$v = $a[torch.arange($a.shape[0]) {// 2|% 2|* 0 - 1}]
$v = $a[$a > 0]
$v = torch.arange({n|m|n + 1})[:, None] {+|*} $a
$v = $a.new_{zeros|ones}({n|1|m}, 4)
$v = self.linear($a)
$v = {self.linear.weight|self.linear.bias} {+|*} $a
"""

REDUCTIONS = """
$v = $a.{sum|mean|amax|amin|any|all|nansum}({0|-1|0, keepdim=True|-1, keepdim=True})
$v = $a.{sum|mean|max|norm|var|count_nonzero}()
$v = $a.{var|std}({0|-1}, correction={0|1})
$v = $a.{cumsum|softmax|log_softmax|logsumexp|argmax}({0|-1})
$v = $a.{sort|max|median|cummax}({0|-1}).values
$v = $a - $a.mean({0|-1}, keepdim=True)
$v = $a * torch.rsqrt($a.pow(2).mean(-1, keepdim=True) + 1e-5)
$v = F.{layer_norm|rms_norm}($a, {$a.shape[-1:]|$a.shape}, eps=1e-5)
$v = F.normalize($a, dim={0|-1})
$v = F.instance_norm($a.T[None])[0].T
$v = F.group_norm($a.T[None], {1|2})[0].T
$v = F.{adaptive_avg_pool1d|avg_pool1d|max_pool1d}($a.T, {1|2}).T
$v = $a.{topk(2, 0).values|kthvalue(1, -1).values|prod(-1)|cumprod(-1)|norm(dim=0)|nanmean(0)}
$v = F.{mse_loss|l1_loss|cosine_similarity}($a, $b.expand_as($a))
$v = F.batch_norm($a, {None, None, training=True|$a.new_ones(4), $a.new_ones(4)})
$v = $a.new_zeros(2, 4).scatter_{add(0, ($a > 0).long(), $a)|reduce(0, ($a > 0).long(), $a, "amax")}
$v = $a.T @ $b
$v = F.scaled_dot_product_attention($a[None, None, :2], $b[None, None], $b[None, None], is_causal={False|n > 1})[0, 0]
"""

WRITES = """
$a.{add_|sub_|mul_|copy_}($b.clone())
$a.{add_|mul_|fill_}({2|0|-1|n})
$a.{zero_|neg_|relu_|abs_|tanh_}()
$a.{clamp_(-1, 2)|cumsum_(0)|tril_()|nan_to_num_(0, 1, -1)}
$a.masked_fill_($b > 0, {0|3})
$a[{0|-1|1:|::2|:1|..., 0|..., 1:3}] {=|+=|*=} {2|$b.sum()|$b.clone()}
$a[$a > 1] = {0|-1}
$a.index_{fill_(0, torch.tensor([0]), 5)|add_(0, torch.tensor([0, 0]), $a[:2].clone())}
$a[..., :2] {=|+=} $a[..., 2:]
torch.{add|mul}($b.clone(), 2, out=$a)
$v = torch.add($a, 1, out={$a.new_empty(0)|torch.empty_like($a)})
$v = $a.clone().{unsqueeze_(0)|transpose_(0, -1)|resize_(2)}
"""

_SIZE = "{n|m|$a.shape[0]|$a.numel()}"
_TEST = "{> 1|== 0|== 1|!= 1|>= 1|< 2|> 2|% 2|% 2 == 0|> 3|< 9|> 64|== m|> m}"
BRANCHES = f"""
$v = $a {{+ 1|* 2}} if {_SIZE} {_TEST} else {{$a|$b}}
if {_SIZE} {_TEST}: $a.{{add_|mul_}}(2)
$v = $a * {{max|min}}({_SIZE}, {{1|2|8}})
$v = $a + ({_SIZE} {_TEST})
$v = $a if {_SIZE} else $a + 1
"""

BUFFERS = """
self.total {+=|-=} {1|n|$a.sum(0)|$a[0]}
self.total = {self.total + 1|self.total * 0.5 + $a.mean(0)|$a[-1].clone()}
self.total[{0|1:}] = $a.sum()
$v = $a {+|*} self.total
$v = self.total{|[1:]|.clone()}
self.steps += 1; $v = $a * self.steps
self.rows[self.steps[None] % 3] = $a[:1]; self.steps.add_(1); $v = self.rows.sum(0)
self.rows.copy_(self.rows.roll(1, 0)); self.rows[0] = $a.sum(0); $v = self.rows + 0
"""

ATTRIBUTES = """
self.count += 1; $v = $a * self.count
$v = $a + 1 if self.first else $a; self.first = False
self.seen.append($a.sum()); $v = $a + {len(self.seen)|self.seen[0]}
$v = $a + self.plain; self.plain = {self.plain + 1|$a.sum(0)}
self.plain.add_(1); $v = $a + self.plain
self.total.data = self.total + 1; $v = $a + self.total
self.total.data.add_(1); $v = $a + self.total
self.steps = self.steps + 0.5; $v = $a * self.steps
self.total = self.total.{to(torch.float64)|to(torch.float16)} + 1; $v = self.total * 2
self.rows = torch.cat([self.rows, $a[:1]]); $v = self.rows.sum(0)
$v = $a + self.memo.setdefault("first", $a.sum())
self.linear.bias.{data.add_(1)|mul_(2)}; $v = $a + self.linear.bias
"""

# Most programs must convert, so the kinds that are often refused are rare.
_WEIGHTS = [(ARITHMETIC, 11), (VIEWS, 9), (REDUCTIONS, 7), (WRITES, 7), (BRANCHES, 3), (BUFFERS, 2), (ATTRIBUTES, 1)]
KINDS = [kind.strip().splitlines() for kind, weight in _WEIGHTS for _ in range(weight)]

MEMBERS = {
    "linear": "self.linear = torch.nn.Linear(4, 4, dtype=torch.float32)",
    "total": 'self.register_buffer("total", torch.ones(4))',
    "rows": 'self.register_buffer("rows", torch.zeros(3, 4))',
    "steps": 'self.register_buffer("steps", torch.tensor(0))',
    "plain": "self.plain = torch.ones(4)",
    "count": "self.count = 0",
    "first": "self.first = True",
    "seen": "self.seen = []",
    "memo": "self.memo = {}",
}

FLOATS = [
    "torch.randint(-8, 9, ($rows, 4)) / 4",
    "torch.randn($rows, 4)",
    "torch.randn($rows, 4) + 100",
    "torch.rand($rows, 4) / 100 + 0.1",
    "(torch.randn($rows, 4) + 1.5).log()",  # some are NaN
    "torch.randint(-8, 9, ($rows, 4)) / torch.randint(0, 9, ($rows, 4))",  # some are infinite
    "torch.randn(4, $rows).T",
]
