"""The workloads' models in JAX: channels last, and weights laid out as Flax lays them out.

The torch modules serve as the outline. They give each layer's settings and its weights' names.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from torch import Tensor, nn

Arrays = dict[str, Array]


def to_jax(tensor: Tensor) -> Array:
    return jnp.array(tensor.detach().cpu().contiguous().numpy())


def weights_of(model: nn.Module) -> tuple[Arrays, Arrays]:
    """The parameters, and BatchNorm's statistics."""
    linear = {id(m.weight) for m in model.modules() if isinstance(m, nn.Linear)}
    linear -= {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    params = {
        name: to_jax(p.permute(2, 3, 1, 0) if p.ndim == 4 else p.T if id(p) in linear else p)
        for name, p in model.named_parameters()
    }
    return params, {k: to_jax(b) for k, b in model.named_buffers() if ".running_" in k}


class Forward:
    """One forward pass, which leaves the next statistics in `stats`.

    A method computes the torch class that it is named after. Products run in `dtype`.
    """

    def __init__(self, model: nn.Module, params: Arrays, stats: Arrays, dtype: type) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.params, self.stats, self.dtype = params, dict(stats), dtype

    def __call__(self, module: nn.Module, x: Array) -> Array:
        return getattr(self, type(module).__name__)(module, x)

    def name(self, module: nn.Module, key: str) -> str:
        return f"{self.paths[module]}.{key}".lstrip(".")

    def own(self, module: nn.Module, key: str = "weight") -> Array:
        return self.params[self.name(module, key)]

    def product(self, x: Array, weight: Array) -> Array:
        return x.astype(self.dtype) @ weight.astype(self.dtype)

    def attention(self, qkv: Array, heads: int) -> Array:
        q, k, v = jnp.unstack(qkv.reshape(*qkv.shape[:2], 3, heads, -1), axis=2)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*qkv.shape[:2], -1)

    def Sequential(self, module, x):
        for child in module.children():
            x = self(child, x)
        return x

    def Linear(self, module, x):
        return self.product(x, self.own(module)) + self.own(module, "bias").astype(self.dtype)

    def Conv2d(self, module, x):
        return lax.conv_general_dilated(
            x.astype(self.dtype),
            self.own(module).astype(self.dtype),
            module.stride,
            [(size, size) for size in module.padding],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    def LayerNorm(self, module, x):
        x = jax.nn.standardize(x.astype(jnp.float32), epsilon=module.eps)
        return x * self.own(module) + self.own(module, "bias")

    def BatchNorm2d(self, module, x):
        x, count = x.astype(jnp.float32), x.size // x.shape[-1]
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        for key, new in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
            name = self.name(module, key)
            self.stats[name] += module.momentum * (new - self.stats[name])
        scale = self.own(module) * lax.rsqrt(variance + module.eps)
        return ((x - mean) * scale + self.own(module, "bias")).astype(self.dtype)

    def MaxPool2d(self, module, x):
        size, stride, pad = module.kernel_size, module.stride, (module.padding,) * 2
        window, strides = (1, size, size, 1), (1, stride, stride, 1)
        return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, ((0, 0), pad, pad, (0, 0)))

    def AdaptiveAvgPool2d(self, module, x):
        return x.mean((1, 2))

    def Embedding(self, module, x):
        return self.own(module)[x]

    def ReLU(self, module, x):
        return jax.nn.relu(x)

    def GELU(self, module, x):
        return jax.nn.gelu(x, approximate=False)

    def Identity(self, module, x):
        return x

    def Transformer(self, module, x):
        x = self(module.tokens, x) + self.own(module, "positions")[: x.shape[1]]
        return self(module.head, self(module.blocks, x))

    def Block(self, module, x):
        qkv = self(module.qkv, self(module.norm, x))
        x = x + self(module.mix, self.attention(qkv, module.heads))
        return x + self(module.mlp, x)

    def GPT2LMHeadModel(self, module, x):
        body = module.transformer
        x = self(body.h, self(body.wte, x) + self.own(body.wpe)[: x.shape[1]])
        return self.product(self(body.ln_f, x), self.own(body.wte).T)

    def GPT2Block(self, module, x):
        qkv = self(module.attn.c_attn, self(module.ln_1, x))
        x = x + self(module.attn.c_proj, self.attention(qkv, module.attn.num_heads))
        hidden = jax.nn.gelu(self(module.mlp.c_fc, self(module.ln_2, x)))
        return x + self(module.mlp.c_proj, hidden)

    def ResNetBottleNeckLayer(self, module, x):
        return jax.nn.relu(self(module.layer, x) + self(module.shortcut, x))

    Conv1D, Flatten = Linear, Identity
    Logits = ModuleList = ResNetForImageClassification = ResNetModel = Sequential
    ResNetEmbeddings = ResNetEncoder = ResNetStage = ResNetConvLayer = ResNetShortCut = Sequential
