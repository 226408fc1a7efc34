"""CLIP's frozen text tower, reading two sentences behind prompt tokens that may differ for each image."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from fas.backbones.loading import Unfilled
from fas.errors import FasError
from fas.models.encoder import Backbone
from fas.nn.stock import classes, is_stock
from fas.ops import private
from fas.ops.derived import stamp
from fas.ops.frozen import Layer, frozen_layers
from fas.ops.registration import needs_gradient


class _Remembered(NamedTuple):
    state: list[Any]
    features: Tensor


class TextTower(Backbone):
    """The sentences are packed into one short sequence.

    Attention is causal, so nothing after a sentence's end token matters, and the words that both
    sentences begin with are the same computation twice. The sequence is therefore the start token, the
    prompt tokens and the shared words, and then each sentence's own words, masked from the other's.
    """

    words: Tensor
    positions: Tensor
    visible: Tensor
    ends: Tensor

    def __init__(self, sentences: tuple[str, str], prompt_tokens: int, **shape: int) -> None:
        from open_clip import tokenize  # here, so that the other methods start without it
        from open_clip.transformer import QuickGELU, TextTransformer

        super().__init__()
        with Unfilled():
            self.tower: Any = TextTransformer(act_layer=QuickGELU, **shape).requires_grad_(False)
        self.heads = shape["heads"]
        self.prompt_tokens = prompt_tokens
        first, second = (row[: row.argmax() + 1].tolist() for row in tokenize(list(sentences)))
        if first == second or max(len(first), len(second)) + prompt_tokens >= self.tower.context_length:
            raise FasError("the two prompts must differ, and with the learnable tokens be under 77 tokens long")
        for name, value in _pack(first, second, prompt_tokens).items():
            self.register_buffer(name, value, persistent=False)
        # As open_clip built them, to tell what has been changed since.
        self._block_parts = [type(module) for module in _parts(self.tower.transformer.resblocks[0])]
        self._other_parts = [type(self.tower.token_embedding), type(self.tower.ln_final)]
        self._stock = classes(*self._block_parts, *self._other_parts)
        self._remembered: _Remembered | None = None

    def load(self, file: str) -> None:
        with safe_open(file, "pt") as weights:
            self.tower.load_state_dict({name: weights.get_tensor(name) for name in self.tower.state_dict()})

    def matrices(self) -> list[nn.Parameter]:
        named = self.tower.transformer.named_parameters()
        return [parameter for name, parameter in named if ".ln_" not in name and not parameter.requires_grad]

    def forward(self, prompts: Tensor | None, kernels: str, shared: bool = False) -> Tensor:
        """Prompt tokens [J, B, M, width], for the first J layers, to the sentences' features [B, 2, size].

        Where the prompts are `shared` by all images, a CPU computes them again only once something has changed.
        """
        if not (shared and self._may_remember(prompts)):
            return self._encode(prompts, kernels)
        known = self._remembered
        if known is None or known.state != self._state(prompts, kernels):
            with torch.inference_mode(False), torch.no_grad():
                features = self._encode(None if prompts is None else prompts.clone(), kernels)
            known = self._remembered = _Remembered(self._state(prompts, kernels), features)
        return known.features.clone()

    def _may_remember(self, prompts: Tensor | None) -> bool:
        """Not on a GPU, where a replayed graph writes to weights unseen."""
        if torch.compiler.is_compiling() or private.in_transform() or not self.words.is_cpu:
            return False
        if torch.is_grad_enabled() and needs_gradient(prompts, *self.parameters()):
            return False
        others = self.tower.token_embedding, self.tower.ln_final
        blocks = self.tower.transformer.resblocks
        return all(is_stock(part, self._stock) for part in others) and all(map(self._is_fusable, blocks))

    def _state(self, prompts: Tensor | None, kernels: str) -> list[Any]:
        return [kernels, self.dtype, None if prompts is None else stamp(prompts), *map(stamp, self.parameters())]

    def _is_fusable(self, block: nn.Module) -> bool:
        parts = _parts(block)
        if [type(part) for part in parts] != self._block_parts or not all(is_stock(p, self._stock) for p in parts):
            return False
        return not (torch.is_grad_enabled() and needs_gradient(*block.parameters()))

    def _encode(self, prompts: Tensor | None, kernels: str) -> Tensor:
        tower = self.tower
        after_prompts = 1 + self.prompt_tokens
        places = tower.positional_embedding[self.positions]
        batch = 1 if prompts is None else prompts.shape[1]
        x = (tower.token_embedding(self.words) + places).expand(batch, -1, -1)
        blocks = tower.transformer.resblocks
        for layer, block in enumerate(blocks):
            if prompts is not None and layer < prompts.shape[0]:
                fresh = prompts[layer] if layer else prompts[0] + places[1:after_prompts]
                x = torch.cat([x[:, :1], fresh, x[:, after_prompts:]], 1)
            read = self.ends if layer == len(blocks) - 1 else slice(None)  # in the end, only the end tokens
            x = self._fused_block(block, x, read, kernels) if self._is_fusable(block) else self._call(block, x)[:, read]
        return tower.ln_final(x) @ tower.text_projection

    def _fused_block(self, block: Any, x: Tensor, read: Tensor | slice, kernels: str) -> Tensor:
        def layers(x: Tensor, first: Layer, second: Layer | None = None) -> Tensor:
            return frozen_layers(x.to(self.dtype), first, second, quick=True, kernels=kernels)

        attn, mlp = block.attn, block.mlp
        qkv = layers(block.ln_1(x), Layer(attn.in_proj_weight, attn.in_proj_bias)).to(x.dtype)
        queries, keys, values = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, self.visible).transpose(1, 2).flatten(2)
        x = x[:, read] + layers(attended[:, read], Layer(attn.out_proj.weight, attn.out_proj.bias))
        expand, contract = Layer(mlp.c_fc.weight, mlp.c_fc.bias), Layer(mlp.c_proj.weight, mlp.c_proj.bias)
        return x + layers(block.ln_2(x), expand, contract)

    def _call(self, block: nn.Module, x: Tensor) -> Tensor:
        hidden = x.new_zeros(self.visible.shape).masked_fill(~self.visible, -torch.inf)
        with self.autocast():
            return block(x, attn_mask=hidden)


def _parts(module: nn.Module) -> list[nn.Module]:
    """`modules()`, in a fraction of its time."""
    parts = [module]
    for child in private.children(module).values():
        if child is not None:
            parts += _parts(child)
    return parts


def _pack(first: list[int], second: list[int], prompt_tokens: int) -> dict[str, Tensor]:
    """The packed sequence of two tokenised sentences, with room for the prompt tokens."""
    common = next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    shared = common + prompt_tokens
    first_places = list(range(shared, len(first) + prompt_tokens))
    second_places = list(range(shared, len(second) + prompt_tokens))
    owner = torch.tensor([0] * shared + [1] * len(first_places) + [2] * len(second_places))
    return {
        "words": torch.tensor(first[:1] + [0] * prompt_tokens + first[1:] + second[common:]),
        "positions": torch.tensor([*range(shared), *first_places, *second_places]),
        "visible": ((owner == 0) | (owner == owner[:, None])).tril(),
        "ends": torch.tensor([shared + len(first_places) - 1, len(owner) - 1]),
    }
