"""transformers' own image encoder, with the projection into the language model's space."""

import torch
from torch import Tensor, nn

from context_bins.decoder.skeleton import empty_model
from context_bins.decoder.weights import Weights
from context_bins.model.checkpoint import Checkpoint
from context_bins.vision.layout import Layout


class Tower(nn.Module):
    """Its modules have their names in the whole model."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        super().__init__()
        whole = empty_model(layout.config)
        self.weights, self._grid = Weights(checkpoint, whole), torch.tensor([[1, *layout.patches]])
        self._takes_patches, self.model = layout.takes_patches, nn.Module.__new__(type(whole.model))
        children = {name: each for name, each in whole.model.named_children() if each is not whole.get_decoder()}
        vars(self.model).update(vars(whole.model), _modules=children)
        state = {name: self.weights.of_shape(name, tuple(empty.shape)) for name, empty in self.state_dict().items()}
        self.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()}, assign=True)

    @property
    def blocks(self) -> list[str]:
        stacks = {name: each for name, each in self.named_modules() if isinstance(each, nn.ModuleList)}
        longest = max(stacks, key=lambda name: len(stacks[name]))
        return [f"{longest}.{index}" for index in range(len(stacks[longest]))]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The image's rows and then each deepstack's, all [rows, E]."""
        model = self.model
        if self._takes_patches:
            result = model.visual(pixels, grid_thw=self._grid)
            return [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
        if hasattr(model, "connector"):  # its `get_image_features` leaves out pictures that are all zero
            return [model.connector(model.vision_model(pixels).last_hidden_state)[0]]
        return [model.get_image_features(pixels, return_dict=True).pooler_output[0]]
