"""The pieces of generated programs: usual spellings first, then near misses."""

from support.compiling import DEVICE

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
    "torch.cat([torch.addcmul(a * cos, -sin, b), torch.addcmul(cos * b, a, sin)], -1)",
    "(torch.stack([cos, sin], -1) * even[..., None] + torch.stack([-sin, 2 * cos], -1)"
    " * odd[..., None]).flatten(-2)",
    "(torch.stack([cos, sin], -2) * a[..., None, :] + torch.stack([-sin, 2 * cos], -2)"
    " * b[..., None, :]).flatten(-2)",
    "torch.cat([a * cos - b * sin, b * sin + a * cos], -1)",
    "torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)",
    "x * torch.cat([cos, sin], -1) + torch.cat([-b, a], -1) * torch.cat([sin, cos], -1)",
    "torch.cat([a * cos - b * sin + a * cos, b * cos + a * sin + b * cos], -1)",
    "torch.cat([torch.sub(a * cos, b * sin, alpha=2), b * cos + a * sin], -1)",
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
    "{x}[:, :, None].repeat(1, 1, G, 1, 1).flatten(1, 2)",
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

# `at` is a column of positions from an input, and `big` is [2 ** 63 - 1, 2 ** 62, -2 ** 63].
EXTREME = "j - at < maxsize", "at - j <= maxsize", "j - at > -maxsize", "j <= big[0]"
EXTREME += "j - at <= big[0]", "j > big[2]", "j + big[1] <= at + (2 ** 62 + {c})", "i - j < maxsize"
EXTREME += "j > at + big[0]", "j <= at.int() * 2 ** 28 * 16 + {w}"
# Inductor's own code does not always wrap arithmetic on `arange` as eager does.
if DEVICE == "cpu":  # where graphs are interpreted
    EXTREME += "j + (maxsize - {w}) > i", "j.int() + (2 ** 31 - {w}) > i.int()"
    EXTREME += "j <= (i + 2 ** 32).int()", "j - {w} <= i * 2 ** 60"

# Statements about `logits`. `extra` is a bias of their shape, which nothing else uses.
LOGIT_STEPS = (
    "logits = 2 * torch.tanh(logits / 2)",
    "logits = logits.tanh()",
    "logits = logits * 0.5",
    "logits = logits + extra",
    "logits = logits - extra",
    "logits = logits + extra + extra",
    "logits = logits + logits",
    "logits = logits / torch.tensor(4.0).sqrt()",
    "logits = torch.add(logits, extra, alpha=3)",
    "logits = logits - logits.amax(-1, keepdim=True)",
    "logits = logits - logits.amax(-2, keepdim=True)",
    "logits = torch.ops.users.tanh(logits)",
)
IN_PLACE_STEPS = (
    "logits *= 0.5",
    "logits.mul_(0.5)",
    "extra += logits; logits = extra",
    "extra.add_(logits); logits = extra",
    "logits = logits + extra; extra.zero_()",
    "torch.nn.Hardtanh(inplace=True)(logits)",
    "F.relu(logits, True)",
    "torch.mul(logits, 0.25, out=logits)",
    "torch.ops.users.mul(logits)",
    "alias = logits.detach(); alias.mul_(0.25)",
    "alias = logits[..., 0]; alias += 2",
    "alias = logits.to(logits.dtype); logits.mul_(0.25); logits = alias",
    "factor = torch.tensor(1.0); factor.mul_(0.25); logits = logits * factor",
)
SOFTMAXES = (
    "logits.softmax(-1)",
    "F.softmax(logits, dim=-1, dtype=torch.float32)",
    "F.dropout(logits.softmax(3), 0.5, training=False)",
    "torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]",
    "torch.cat([sinks, logits], -1).softmax(-1)[..., :-1]",
    "logits.softmax(-2)",
    "torch.masked.softmax(logits, -1, mask=noise)",
    "torch.ops.users.softmax(logits / 3, -1)",
    "torch.ops.users.softmax(logits / 6, -1)",
)
