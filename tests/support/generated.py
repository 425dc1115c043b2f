"""Writes small programs around attention and quant, as source that a failure can print.

Most steps have their usual spellings, and near misses that differ from those in one detail.
"""

import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

from support import custom_ops, planning  # noqa: F401 (programs call them through torch.ops)
from support.properties import Choices
from support.spellings import (
    ACTIVATIONS,
    EXTREME,
    IN_PLACE_STEPS,
    LAYOUTS,
    LOGIT_STEPS,
    NEARLY,
    NORMS,
    REPEATS,
    ROTATIONS,
    SEEN,
    SOFTMAXES,
    SQUARE,
    VIEWS,
)

WRITTEN_OUT = "scores", "steps", "fills", "softmax"


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    dim: int


def key_marks(count, dim):
    """Each key has one channel, with a sign that alternates among the keys that share it.

    An average of them is then a few times one key's part at most, so no key can hide in it.
    """
    keys = torch.arange(count)
    return F.one_hot(keys % dim, dim) * (-1) ** (keys // dim)[:, None]


class Tame(Choices):
    """Mostly takes the first option, which is the usual spelling."""

    def __init__(self, pick):
        self._pick = pick

    def between(self, low, high):
        return self._pick.between(low, high) if self._pick.one_in(5) else low


class Program:
    """It returns a list. A quant's entry is ``(codes, scale, another use of them or None)``."""

    def __init__(self, pick):
        self._lines, self._writable_v, self._key_offset = [], "v", 100
        self.dtype = torch.float32 if pick.one_in(8) else pick(torch.bfloat16, torch.float16)
        # A near miss only tests a matcher if all around it is fused, so most parts are usual.
        focus = pick("mask", "norm", "rope", "cache", "quant", *WRITTEN_OUT, "steps", "all")
        self._focus, self._choices = focus, pick
        q_len = pick(19, 1, 5, 33)
        kv_len = pick(q_len, q_len, q_len + 7, 140, 3)
        self.sizes = Sizes(
            pick(2, 1, 3), pick(2, 1), pick(1, 2, 3), q_len, kv_len, pick(32, 40, 64)
        )
        if focus == "cache":
            self.sizes = self.sizes._replace(batch=pick(2, 3), kv_len=q_len + 7)
        elif focus in ("norm", "rope"):
            self.sizes = self.sizes._replace(kv_len=q_len)
        elif pick.one_in(6):  # any permutation has the same shape
            self.sizes = Sizes(pick(2, 16), 16, 1, 16, 16, 16)
        self._add("(B, H, L, D), S, G = q.shape, k.shape[2], q.shape[1] // k.shape[1]")
        self._add("results = []")
        self._prologue()
        self.attention_count = 1 + self._pick_for().one_in(3)
        for _ in range(self.attention_count):
            self._attention()
            # torch's own kernels disagree on what a query of NaN gives.
            self._add("q = out.to(q.dtype).nan_to_num()")
            self._key_offset = 1  # a large one would magnify the rounding that is now in q
        self._epilogue()
        if self._pick_for("quant").one_in(2):
            self._lone_quant()
        names = "q, k, v, new, tables, weight, padding, noise, lengths, start, scale, slopes, big"
        self.source = "\n    ".join([f"def program({names}):", *self._lines, "return results"])

    def function(self):
        names = {"torch": torch, "F": F, "math": math, "inf": math.inf, "maxsize": sys.maxsize}
        exec(self.source, names)
        return names["program"]

    def inputs(self, seed, device, longer=0, counts_keys=False):
        """``counts_keys``: every key has the same weight, and its value is one of `key_marks`."""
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
        if counts_keys:
            floats[0].zero_()
            floats[2][:], floats[3][1] = key_marks(kv_len, dim), key_marks(q_len, dim)
        others = [
            torch.rand(batch, kv_len) < 0.7,
            torch.rand(batch, kv_heads * group, q_len, kv_len) < 0.8,
            torch.randint(kv_len + 1, (batch,)),
            torch.randint(max(kv_len - q_len, 0) + 1, ()),
            torch.rand(()) * 0.02 + 0.01,
            torch.rand(kv_heads * group, 1, 1),
            torch.tensor([sys.maxsize, 2**62, -sys.maxsize - 1]),
        ]
        return [x.to(device, self.dtype) for x in floats] + [x.to(device) for x in others]

    def _add(self, *lines):
        self._lines += lines

    def _pick_for(self, *parts):
        return self._choices if self._focus in (*parts, "all") else Tame(self._choices)

    def _prologue(self):
        pick, is_focus = self._pick_for("norm"), self._focus in ("norm", "rope", "cache")
        writes_cache = self._focus == "cache" or (
            self.sizes.q_len < self.sizes.kv_len and pick.one_in(3)
        )
        keys = "new_k" if writes_cache else "k"
        if writes_cache:
            self._add("new_k, new_v = new")
        for x in ("q", keys, "v"):
            if pick.one_in(5) and not (writes_cache and x == "v"):
                layout = pick(*LAYOUTS)
                if x == "v" and "expand" in layout:  # eager refuses to write to an expanded view
                    self._writable_v = "given_v"
                    self._add("given_v = v")
                self._add(f"{x} = {layout.format(x=x)}")
        if not writes_cache and pick.one_in(12):
            self._add("k = v")
        if is_focus or pick.one_in(2):
            norm = pick.one_in(2) and pick.usually(*NORMS)
            rotation = self._pick_for("rope")(*ROTATIONS)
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
            self._cache_writes()
            self._add(pick("start += L", "lengths += 1"))

    def _cache_writes(self):
        pick = self._pick_for("cache")
        if pick.one_in(2):  # into new tensors, from a prefix that the sequences may share
            self._add("at = at % S")
            prefix = pick.usually("{x}[:1].expand_as({x})", "{x}", "torch.cat([{x}, {x}])[B:]")
            for x in "kv":
                self._add(f"{x} = {prefix.format(x=x)}.index_copy(2, at, new_{x})")
            return
        self._add(pick("k[:, :, at] = new_k", "at = at % S; k.index_copy_(2, at, new_k)"))
        self._add(
            pick.usually("v[:, :, at] = new_v", "v[:, :, at] += new_v", "v[:, :, :L] = new_v")
        )

    def _condition(self, depth=0):
        pick = self._pick_for("mask")
        if depth < 2 and pick.one_in(2):
            left, right = self._condition(depth + 1), self._condition(depth + 1)
            return pick("{} & {}", "{} & {}", "{} | {}", "~(~{} | ~{})", "{} ^ {}").format(
                f"({left})", f"({right})"
            )
        is_square = self.sizes.q_len == self.sizes.kv_len
        atoms = pick(SEEN, NEARLY, EXTREME, SQUARE if is_square else SEEN)
        return pick(*atoms).format(c=pick(0, 1, -1, 3), w=pick(4, 1, 11, 200))

    def _mask(self, is_written_out):
        """Defines ``seen`` and ``bias``."""
        self._add(
            "i, j = torch.arange(L, device=q.device)[:, None], torch.arange(S, device=q.device)",
            "h, at = torch.arange(H, device=q.device)[:, None, None], i + lengths[0] % 3",
            "ones, ids = q.new_ones(L, S, dtype=torch.bool), (~padding).cumsum(1)",
            f"seen = torch.atleast_2d({self._condition()})",
            "seen = seen"
            + self._choices(" & ones", ".expand(B, H, L, S)", ".expand(*seen.shape[:-1], S)"),
            "low = "
            + self._pick_for("mask", "fills")("-inf", "torch.finfo(q.dtype).min", "-inf", "-3.0"),
        )
        bias = self._pick_for("mask")(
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
        pick = self._pick_for()
        is_written_out = self._focus in WRITTEN_OUT or self._choices.one_in(3)
        is_masked = self._focus in ("mask", "fills") or self._choices.one_in(2)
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
            options = [
                self._choices("seen", "bias")
                if is_masked
                else f"is_causal={self._choices(True, False)}"
            ]
            options.append("scale=" + pick.usually("None", "0.1", "D ** -0.5", "1 / D", "-0.1"))
            options.append(f"enable_gqa={not repeats}")
            call = f"F.scaled_dot_product_attention({{}}, {', '.join(options)})"
            if not is_masked and repeats and self._choices.one_in(3):
                operands = "*(x.flatten(0, 1) for x in (q, keys, values))"
                self._add(f"out = {call.format(operands)}.unflatten(0, (B, H))")
            else:
                self._add(f"out = {call.format('q, keys, values')}")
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

    def _scores(self):
        pick, is_cube = self._pick_for("scores"), self.sizes.dim == self.sizes.kv_len == 16
        operands = pick(
            "q, keys",
            "q.float(), keys.float()",
            f"q.float() * 1.01, keys.float() + {self._key_offset}",  # no 16-bit float holds these
            "q.half(), keys.half()",
        )
        self._add(f"left, right = {operands}")
        transposed = pick("right.mT", "right.transpose(2, 3)", "right.permute(0, 1, 3, 2)")
        if is_cube and "100" not in operands:
            transposed = pick(transposed, "right", "right.permute(0, 2, 3, 1)")
        logits = pick(
            "left @ {} * D ** -0.5",
            "left @ {} / math.sqrt(D)",
            "(left * 0.1) @ {}",
            "0.2 * (left @ {})",
            "torch.bmm(left.flatten(0, 1), {}.flatten(0, 1)).view(B, H, L, S) / 6",
        )
        self._add(f"logits = {logits.format(transposed)}")
        return "100" in operands

    def _masking(self):
        pick = self._pick_for("fills")
        first = pick(
            "logits + bias",
            "logits.masked_fill(~seen, low)",
            "torch.where(seen, logits, low)",
            "logits.masked_fill(seen.int() == 0, low)",
            "logits.masked_fill_((~seen).expand_as(logits), low)",
            "logits.add_(bias)",
            "logits * seen",
        )
        steps = [f"logits = {first}"]
        if pick.one_in(2):
            # As for `bias`, a row must not be left with finite biases alone.
            spared = " & (j > 0)" if "bias" in first else ""
            fill = pick("max(-1e9, torch.finfo(logits.dtype).min)", "-inf", "-2e4")
            second = f"logits = logits.masked_fill(~padding[:, None, None]{spared}, {fill})"
            steps.insert(pick(1, 0), second)
        return ["low = max(low, torch.finfo(logits.dtype).min) if low > -inf else low", *steps]

    def _written_out(self, is_masked):
        pick = self._pick_for("steps")
        is_far_from_zero = self._scores()
        self._add("extra = (noise * 2 - slopes).to(logits.dtype)")
        count = pick(1, 1, 2) if self._focus == "steps" else pick(0, 1, 2)
        steps = [pick(*pick(LOGIT_STEPS, IN_PLACE_STEPS, IN_PLACE_STEPS)) for _ in range(count)]
        steps = [] if is_far_from_zero else steps
        masking = self._masking() if is_masked else []
        self._add(*(masking + steps if pick.one_in(5) else steps + masking))
        self._add("sinks = slopes.to(logits.dtype).expand(B, H, L, 1)")
        pick = self._pick_for("softmax")
        self._add(f"weights = {pick(*SOFTMAXES)}.to(values.dtype)")
        if pick.one_in(5):
            self._add(
                pick(
                    "results.append(weights)",
                    "weights.mul_(2)",
                    "values = values * 1; values += 1",
                    "weights[..., 0] = 0",
                    "logits.zero_()",
                )
            )
        product = pick(
            "weights @ values",
            "torch.einsum('bhls,bhsd->bhld', weights, values)",
            "weights.flatten(0, 1).bmm(values.flatten(0, 1)).view(B, H, L, D)",
        )
        self._add(f"out = {product}")

    def _epilogue(self):
        pick = self._pick_for("quant")
        self._add(f"x = {pick.usually(*VIEWS)}")
        if self._choices.one_in(4):
            self._add("results.append(x)")
            return
        self._quant()
        if pick.one_in(5):
            self._add(
                f"results.append({pick('x', 'out', 'x.abs().amax(-1)', 'out.abs().mean(2)')})"
            )

    def _lone_quant(self):
        pick = self._choices
        self._add(f"x, y = new{pick('', '.transpose(2, 3)', '.flatten(1, 3)')}")
        if pick(True, False):
            self._add(pick("x = x + y", "x = x + y; results.append(x)", "x = x - y", "pass"))
            self._add("x = " + pick(*NORMS).format(x="x", w="weight"))
        else:
            self._add(f"x = {pick(*ACTIVATIONS)}")
        for _ in range(pick(1, 1, 2)):
            self._quant()

    def _quant(self):
        pick = self._pick_for("quant")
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
