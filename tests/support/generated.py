"""Writes small programs around attention and quant, as source that a failure can print.

Most steps have their usual spellings, and near misses that differ from those in one detail.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

SEEN = "abs(i - j) <= {w}", "j <= i + {c}", "j < i + {c}", "i - j < {w}", "i >= j", "j > i - {w}"
SEEN += "j <= i + (S - L)", "j < lengths[:, None, None, None]", "j >= lengths[0] - {w}"
SEEN += "padding[:, None, None]", "padding[:, None, None].long() != 0", "noise", "noise[0, 0]"
SEEN += "ones.tril({c})", "~ones.triu({c})", "ones.triu(-{w})", "j <= i + lengths[0] - {w}"
NEARLY = "j >= i", "2 * j <= i + {w}", "j <= 2 * i", "j // 4 <= i // 4", "(i + j) % 3 != 1"
NEARLY += "j != i", "j == i", "j <= i + h", "j <= i.flip(0)", "j.flip(0) <= i", "j < {w}", "i < {w}"
NEARLY += "(j - i).to(torch.uint8) < 200", "j <= i + 0.5", "j.float() * 0.5 < i", "i * j < 30"
NEARLY += "abs(i - j) >= {c}", "j <= i.roll(1, 0)", "j.clamp(max={w}) <= i", "-j >= {c} - i"
SQUARE = "ids[:, None, :, None] == ids[:, None, None]", "(j <= i).T", "padding[:, None, :, None]"
SQUARE += "ids[:, None, :, None] >= ids[:, None, None]", "noise.mT"

LAYOUTS = (
    "{x}",
    "{x}.transpose(1, 2).contiguous().transpose(1, 2)",
    "F.pad({x}, (1, 2))[..., 1:-2]",
    "{x}.mT.contiguous().mT",
    "{x}[:1].expand_as({x})",
    "{x}.repeat_interleave(2, 2)[:, :, ::2]",
)
ROTATIONS = (
    "torch.cat([a * cos - b * sin, b * cos + a * sin], -1)",
    "x * torch.cat([cos, cos], -1) + torch.cat([-b, a], -1) * torch.cat([sin, sin], -1)",
    "torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)",
    "torch.cat([a * cos + b * sin, b * cos - a * sin], -1)",
    "torch.cat([a * cos - b * sin, b * sin + a * cos], -1)",
    "torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)",
    "x * torch.cat([cos, sin], -1) + torch.cat([-b, a], -1) * torch.cat([sin, cos], -1)",
)
NORMS = (
    "F.rms_norm({x}, {x}.shape[-1:], {w}, 1e-6)",
    "{w} * ({x}.float() * torch.rsqrt({x}.float().pow(2).mean(-1, True) + 0.25)).to({x}.dtype)",
    "({x}.float() / ({x}.float().square().mean(-1, True) + 1e-5).sqrt() * (1 + {w})).to({x}.dtype)",
    "{w} * ({x} * torch.rsqrt({x}.pow(2).mean(-2, True) + 1))",
    "{w} * ({x} * torch.rsqrt({x}.pow(2).sum(-1, True) + 1))",
    "F.layer_norm({x}, {x}.shape[-1:], {w})",
)
REPEATS = (
    "{x}[:, :, None].expand(-1, -1, G, -1, -1).flatten(1, 2)",
    "{x}.repeat_interleave(G, 1)",
    "{x}.repeat(1, G, 1, 1)",
    "{x}[:, None].expand(-1, G, -1, -1, -1).flatten(1, 2)",
)
VIEWS = (
    "out.transpose(1, 2).flatten(2)",
    "out.transpose(1, 2).contiguous().view(-1, H * D)",
    "out.float().permute(0, 2, 1, 3).reshape(B, L, -1)",
    "out.transpose(1, 2)",
    "out",
    "out.reshape(B, L, -1)",
    "out.permute(2, 0, 1, 3).flatten(2)",
    "out.permute(0, 2, 3, 1).flatten(2)",
    "out.transpose(1, 2).flatten(2)[:, -1]",
    "out.transpose(1, 2).flatten(2) * 2",
)
ACTIVATIONS = "F.silu(x) * y", "F.gelu(x) * y", "F.gelu(x, approximate='tanh')", "x * x.sigmoid()"
ACTIVATIONS += "x * (1.702 * x).sigmoid() * y", "F.silu(x) + y", "F.silu(x) * y[..., :1]", "x"


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    dim: int


class Program:
    """It returns a list. A quant's entry is ``(codes, scale, another use of them or None)``."""

    def __init__(self, pick):
        self._pick, self._lines = pick, []
        self._writable_v = "v"
        self.dtype = pick(torch.bfloat16, torch.float16, torch.bfloat16, torch.float32)
        q_len = pick(19, 1, 5, 33)
        kv_len = pick(q_len, q_len, q_len + 7, 140, 3)
        self.sizes = Sizes(
            pick(2, 1, 3), pick(2, 1), pick(1, 2, 3), q_len, kv_len, pick(32, 40, 64)
        )
        if pick.one_in(6):  # any permutation has the same shape
            self.sizes = Sizes(pick(2, 16), 16, 1, 16, 16, 16)
        self._add("(B, H, L, D), S, G = q.shape, k.shape[2], q.shape[1] // k.shape[1]")
        self._add("results = []")
        self._prologue()
        for _ in range(1 + pick.one_in(5)):
            self._attention()
            self._add("q = out.to(q.dtype)")
        self._epilogue()
        if pick.one_in(3):
            self._lone_quant()
        names = "q, k, v, new, tables, weight, padding, noise, lengths, start, scale, slopes"
        self.source = "\n    ".join([f"def program({names}):", *self._lines, "return results"])

    def function(self):
        names = {"torch": torch, "F": F, "math": math, "inf": math.inf}
        exec(self.source, names)
        return names["program"]

    def inputs(self, seed, device, longer=0):
        torch.manual_seed(seed)
        batch, kv_heads, group, q_len, kv_len, dim = self.sizes
        q_len, kv_len = (n + longer * (n not in (1, 16)) for n in (q_len, kv_len))
        angles = torch.rand(batch, 1, max(q_len, kv_len), dim // 2) * 6
        floats = [
            torch.randn(batch, kv_heads * group, q_len, dim),
            *(torch.randn(batch, kv_heads, kv_len, dim) for _ in range(2)),
            torch.randn(2, batch, kv_heads, q_len, dim),
            torch.stack([angles.cos(), angles.sin()]),
            torch.rand(dim) * 0.5 + 0.25,
        ]
        others = [
            torch.rand(batch, kv_len) < 0.7,
            torch.rand(batch, kv_heads * group, q_len, kv_len) < 0.8,
            torch.randint(kv_len + 1, (batch,)),
            torch.randint(max(kv_len - q_len, 0) + 1, ()),
            torch.rand(()) * 0.02 + 0.01,
            torch.rand(kv_heads * group, 1, 1),
        ]
        return [x.to(device, self.dtype) for x in floats] + [x.to(device) for x in others]

    def _add(self, *lines):
        self._lines += lines

    def _prologue(self):
        pick = self._pick
        writes_cache = self.sizes.q_len < self.sizes.kv_len and pick.one_in(2)
        keys = "new_k" if writes_cache else "k"
        if writes_cache:
            self._add("new_k, new_v = new")
        for x in ("q", keys, "v"):
            if pick.one_in(3) and not (writes_cache and x == "v"):
                layout = pick(*LAYOUTS)
                if x == "v" and "expand" in layout:  # eager refuses to write to an expanded view
                    self._writable_v = "given_v"
                    self._add("given_v = v")
                self._add(f"{x} = {layout.format(x=x)}")
        if pick.one_in(2):
            norm, rotation = pick.one_in(2) and pick.usually(*NORMS), pick(*ROTATIONS[: pick(3, 7)])
            for x in ("q", keys):
                self._add(f"x = {norm.format(x=x, w='weight') if norm else x}")
                self._add(
                    f"cos, sin = tables[..., :x.shape[2], :]{pick('', '', '', '', '', '.flip(0)')}"
                )
                self._add("(a, b), even, odd = x.chunk(2, -1), x[..., ::2], x[..., 1::2]")
                self._add(f"{x} = {pick(*ROTATIONS) if pick.one_in(8) else rotation}")
            if pick.one_in(6):
                self._add(f"results.append({pick('q', keys, 'x')})")
        if writes_cache:
            steps = "torch.arange(L, device=q.device)"
            self._add("at = " + pick(f"{steps} + start", f"S - 1 - {steps}", f"{steps} - L"))
            if pick.one_in(5):
                self._add("results.append(k * 2)")
            self._add(pick("k[:, :, at] = new_k", "k.index_copy_(2, at % S, new_k)"))
            self._add(pick("v[:, :, at] = new_v", "v[:, :, at] += new_v", "v[:, :, :L] = new_v"))
            self._add(pick("start += L", "lengths += 1"))

    def _condition(self, depth=0):
        pick = self._pick
        if depth < 2 and pick.one_in(2):
            left, right = self._condition(depth + 1), self._condition(depth + 1)
            return pick("{} & {}", "{} & {}", "{} | {}", "~(~{} | ~{})", "{} ^ {}").format(
                f"({left})", f"({right})"
            )
        is_square = self.sizes.q_len == self.sizes.kv_len
        atoms = pick(SEEN, SEEN, NEARLY, SQUARE if is_square else SEEN)
        return pick(*atoms).format(c=pick(0, 1, -1, 3), w=pick(4, 1, 11, 200))

    def _mask(self, is_written_out):
        """Defines ``seen`` and ``bias``."""
        self._add(
            "i, j = torch.arange(L, device=q.device)[:, None], torch.arange(S, device=q.device)",
            "h = torch.arange(H, device=q.device)[:, None, None]",
            "ones, ids = q.new_ones(L, S, dtype=torch.bool), (~padding).cumsum(1)",
            f"seen = torch.atleast_2d({self._condition()})",
            "seen = seen"
            + self._pick(" & ones", ".expand(B, H, L, S)", ".expand(*seen.shape[:-1], S)"),
            "low = " + self._pick("-inf", "torch.finfo(q.dtype).min", "-inf", "-3.0"),
        )
        bias = self._pick(
            "torch.where(seen, 0.0, low).to(q.dtype)",
            "q.new_zeros(seen.shape).masked_fill(~seen, low)",
            "(~seen).to(q.dtype) * max(low, -50000)",
            "torch.where(seen, -slopes * abs(i - j) / 8, low).to(q.dtype)",
            "torch.where(seen, low, 0.0).to(q.dtype)",
        )
        self._add(f"bias = {bias}")
        # In a row that is all hidden, eager's 16-bit sum loses the logits, and Inductor's does not.
        if is_written_out and (self.dtype == torch.float16 or "50000" in bias):
            self._add("bias = torch.where(j == 0, 0.0, bias)")

    def _attention(self):
        pick = self._pick
        is_written_out, is_masked = pick.one_in(3), not pick.one_in(4)
        repeats = is_written_out or pick(True, False)
        repeat = pick(*REPEATS) if repeats else "{x}"
        of_values = pick(*REPEATS) if repeats and pick.one_in(6) else repeat
        self._add(f"keys, values = {repeat.format(x='k')}, {of_values.format(x='v')}")
        if pick.one_in(8):
            restored = "{}.to(torch.float8_e4m3fn).to(q.dtype) * " + pick(
                "0.5", "weight", "(scale * 40)"
            )
            self._add(*(f"{x} = {restored.format(x)}" for x in ("keys", "values")))
        if is_masked:
            self._mask(is_written_out)
        if is_written_out:
            self._written_out(is_masked)
        else:
            options = [pick("seen", "bias") if is_masked else f"is_causal={pick(True, False)}"]
            options.append("scale=" + pick.usually("None", "0.1", "D ** -0.5", "1 / D", "-0.1"))
            options.append(f"enable_gqa={not repeats}")
            self._add(
                f"out = F.scaled_dot_product_attention(q, keys, values, {', '.join(options)})"
            )
        if pick.one_in(5):
            self._add(
                pick(
                    f"{self._writable_v}.mul_(2)",
                    "padding.logical_not_()",
                    "out.mul_(3)",
                    "scale.mul_(2)",
                    "out[:, 0] = 1",
                )
            )

    def _written_out(self, is_masked):
        pick, is_cube = self._pick, self.sizes.dim == self.sizes.kv_len == 16
        transposed = pick("keys.mT", "keys.transpose(2, 3)", "keys.permute(0, 1, 3, 2)")
        if is_cube:
            transposed = pick(transposed, "keys", "keys.permute(0, 2, 3, 1)")
        logits = pick(
            "q @ {} * D ** -0.5", "q @ {} / math.sqrt(D)", "(q * 0.1) @ {}", "0.2 * (q @ {})"
        )
        self._add(f"logits = {logits.format(transposed)}")
        steps = [pick("2 * torch.tanh(logits / 2)", "logits.tanh()", "logits * 0.5")] * pick.one_in(
            3
        )
        if is_masked:
            masked = (
                "logits + bias",
                "logits.masked_fill(~seen, low)",
                "torch.where(seen, logits, low)",
            )
            steps.insert(pick(1, 1, 1, 0), pick(*masked, "logits.add_(bias)", "logits * seen"))
        self._add(*(f"logits = {step}" for step in steps))
        weights = pick.usually(
            "logits.softmax(-1)",
            "F.softmax(logits, dim=-1, dtype=torch.float32).to(q.dtype)",
            "F.dropout(logits.softmax(3), 0.5, training=False)",
            "torch.cat([logits, slopes.to(q.dtype).expand(B, H, L, 1)], -1).softmax(-1)[..., :-1]",
            "torch.cat([slopes.to(q.dtype).expand(B, H, L, 1), logits], -1).softmax(-1)[..., :-1]",
            "logits.softmax(-2)",
        )
        self._add(f"weights = {weights}")
        if pick.one_in(8):
            self._add(
                pick(
                    "results.append(weights)", "weights.mul_(2)", "values = values * 1; values += 1"
                )
            )
        self._add(
            "out = " + pick("weights @ values", "torch.einsum('bhls,bhsd->bhld', weights, values)")
        )

    def _epilogue(self):
        self._add(f"x = {self._pick.usually(*VIEWS)}")
        if self._pick.one_in(6):
            self._add("results.append(x)")
            return
        self._quant()
        if self._pick.one_in(5):
            self._add(
                f"results.append({self._pick('x', 'out', 'x.abs().amax(-1)', 'out.abs().mean(2)')})"
            )

    def _lone_quant(self):
        pick = self._pick
        self._add(f"x, y = new{pick('', '.transpose(2, 3)', '.flatten(1, 3)')}")
        if pick(True, False):
            self._add(pick("x = x + y", "x = x + y; results.append(x)", "x = x - y", "pass"))
            self._add("x = " + pick(*NORMS).format(x="x", w="weight"))
        else:
            self._add(f"x = {pick(*ACTIVATIONS)}")
        for _ in range(pick(1, 1, 2)):
            self._quant()

    def _quant(self):
        pick = self._pick
        kind, limit = pick(("e4m3fn", 448), ("e4m3fn", 448), ("e5m2", 57344), ("e4m3fn", 240))
        self._add("z = " + pick("x.float()", "x.float().unflatten(-1, (-1, 8))", "x.float()", "x"))
        amax = pick(
            "z.abs().amax(-1, keepdim=True)",
            "z.abs().max()",
            None,
            "z.abs().max(dim=-1, keepdim=True).values",
            "z.abs().amax(-1)[..., None]",
            "z.abs().amax(-2, keepdim=True)",
            "z.abs().amax((-2, -1), keepdim=True)",
            "z.abs().amax(-1, keepdim=True).flip(0)",
            "z.amax(-1, keepdim=True).abs() + 1",
        )
        formulas = (
            "{0}.clamp(min=1e-6) / {1}",
            "({0} + 1e-4) * (1 / {1})",
            "{0}.clamp(0.5, 2) / {1}",
        )
        formulas += (
            "torch.exp2(torch.ceil(torch.log2({0} / {1} + 1e-9)))",
            "({0} / {1}).clamp(min=1e-3)",
        )
        formulas = formulas[:3] if "flip" in str(amax) else formulas
        step = (
            pick.usually(*formulas).format(f"({amax}).float()", limit)
            if amax
            else pick("scale", "0.02")
        )
        self._add(f"step = {step}")
        scaled = pick("z.float() / step", "z.float() * (1 / step)")
        clamped = pick(f"clamp(-{limit}, {limit})", f"clamp(min=-{limit}).clamp(max={limit / 4})")
        if "exp2" in step:  # it may round to either power, which would decide what is clipped
            clamped = f"clamp(-{limit}, {limit})"
        self._add(f"codes = ({scaled}).{clamped}.to(torch.float8_{kind})")
        self._add(f"results.append((codes, step, {pick('None', 'None', 'codes.float() * step')}))")
