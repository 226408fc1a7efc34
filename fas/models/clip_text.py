"""CLIP's frozen text tower, reading two sentences behind prompt tokens that may differ for each image."""

from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from fas.errors import FasError, requiring_extra
from fas.models.encoder import Backbone
from fas.models.weights import Unfilled
from fas.ops.frozen import Layer, frozen_layers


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
        super().__init__()
        with requiring_extra("clip", "S-CPTL"):
            from open_clip import tokenize
            from open_clip.transformer import QuickGELU, TextTransformer
        with Unfilled():
            self.tower: Any = TextTransformer(act_layer=QuickGELU, **shape).requires_grad_(False)
        self.heads, self.prompt_tokens = shape["heads"], prompt_tokens
        first, second = (row[: row.argmax() + 1].tolist() for row in tokenize(list(sentences)))
        if first == second or max(len(first), len(second)) + prompt_tokens >= self.tower.context_length:
            raise FasError("the two prompts must differ, and with the learnable tokens be under 77 tokens long")
        common = next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
        shared = common + prompt_tokens
        own = [list(range(shared, len(words) + prompt_tokens)) for words in (first, second)]
        owner = torch.tensor([0] * shared + [1] * len(own[0]) + [2] * len(own[1]))
        buffers = {
            "words": torch.tensor(first[:1] + [0] * prompt_tokens + first[1:] + second[common:]),
            "positions": torch.tensor([*range(shared), *own[0], *own[1]]),
            "visible": ((owner == 0) | (owner == owner[:, None])).tril(),
            "ends": torch.tensor([shared + len(own[0]) - 1, len(owner) - 1]),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value, persistent=False)

    def load(self, file: str) -> None:
        with safe_open(file, "pt") as weights:
            self.tower.load_state_dict({name: weights.get_tensor(name) for name in self.tower.state_dict()})

    def matrices(self) -> list[nn.Parameter]:
        return [p for name, p in self.tower.transformer.named_parameters() if ".ln_" not in name]

    def forward(self, prompts: Tensor | None, kernels: str) -> Tensor:
        """Prompt tokens [J, B, M, width], for the first J layers, to the sentences' features [B, 2, size]."""
        tower, slot = self.tower, slice(1, 1 + self.prompt_tokens)
        places = tower.positional_embedding[self.positions]
        x = (tower.token_embedding(self.words) + places).expand(1 if prompts is None else prompts.shape[1], -1, -1)
        for i, block in enumerate(blocks := tower.transformer.resblocks):
            if prompts is not None and i < len(prompts):
                x = torch.cat([x[:, :1], prompts[i] if i else prompts[0] + places[slot], x[:, slot.stop :]], 1)
            attn, mlp = block.attn, block.mlp
            qkv = self._layers(block.ln_1(x), kernels, Layer(attn.in_proj_weight, attn.in_proj_bias))
            queries, keys, values = qkv.to(x.dtype).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(queries, keys, values, self.visible).transpose(1, 2).flatten(2)
            if block is blocks[-1]:  # only the end tokens are read
                x, attended = x[:, self.ends], attended[:, self.ends]
            x = x + self._layers(attended, kernels, Layer(attn.out_proj.weight, attn.out_proj.bias))
            layers = Layer(mlp.c_fc.weight, mlp.c_fc.bias), Layer(mlp.c_proj.weight, mlp.c_proj.bias)
            x = x + self._layers(block.ln_2(x), kernels, *layers)
        return tower.ln_final(x) @ tower.text_projection

    def _layers(self, x: Tensor, kernels: str, first: Layer, second: Layer | None = None) -> Tensor:
        return frozen_layers(x.to(first.weight.dtype), first, second, quick=True, kernels=kernels)
