"""The weights of the blocks that predict further tokens (MTP). They are converted and compared, and never run."""

from collections.abc import Mapping
from itertools import product

from logitproof.families.family import Family
from logitproof.families.tensor_map import TensorMap
from logitproof.formats.stored import StoredTensor
from logitproof.graph.taps import layer_of, tap_name
from logitproof.graph.weights import Weight


def prediction_weights(
    settings: Family, tensor_map: TensorMap, tensors: Mapping[str, StoredTensor]
) -> dict[str, Weight]:
    """Returns no weights if any is absent or has another shape, so that the model can still be opened."""
    if not settings.prediction_layers:
        return {}
    blocks = range(settings.layers, settings.stored_layers)
    longer = settings.changed(layers=blocks.stop, prediction_layers=0).graph()
    shapes = {name: shape for name, shape in longer.weight_shapes.items() if layer_of(name) in blocks}
    width, table = (settings.width,), (settings.vocab_size, settings.width)
    needed = {"next_token_norm": width, "next_stream_norm": width, "next_input": (settings.width, 2 * settings.width)}
    # Without these, the block uses the model's own.
    optional = {"next_embed": table, "next_final_norm": width, "next_logits": table}
    for layer, (role, shape) in product(blocks, (needed | optional).items()):
        if role in needed or tensor_map.name(tap_name(layer, role)) in tensors:
            shapes[tap_name(layer, role)] = shape
    stacks = tensor_map.stacks(shapes)
    if not all(name in tensors and stack.fits(tensors[name]) for name, stack in stacks.items()):
        return {}
    return {key: weight for name, stack in stacks.items() for key, weight in stack.split(tensors[name]).items()}
