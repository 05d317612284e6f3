"""Packs a checkpoint in each format, without the code under test. Each function returns the values that it stored."""

import json
import shutil

import numpy as np
import safetensors.torch
import torch

from tests.tiny import edit_json

SIZES = {"hidden_size": 64, "intermediate_size": 128}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def rewrite(folder, change):
    """Lets `change` edit the checkpoint's dictionary of tensors."""
    with safetensors.safe_open(path := folder / "model.safetensors", "pt") as file:
        metadata = file.metadata()
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file({name: each.contiguous() for name, each in tensors.items()}, path, metadata)
    return folder


def changed_copy(folder, out, change):
    return rewrite(shutil.copytree(folder, out), change)


def by_mlx(source, out, **options):
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.utils import load_model

    mlx_lm.convert(str(source), str(out), **{"quantize": True, "q_group_size": 32} | options)
    values = {}
    for name, layer in load_model(out)[0].named_modules():
        if "scales" in layer:
            # With float32 scales, MLX does not round what it decodes.
            parts = [layer[key].astype(mx.float32) for key in ("scales", "biases") if layer.mode == "affine"]
            settings = {key: getattr(layer, key) for key in ("group_size", "bits", "mode")}
            decoded = mx.dequantize(layer.weight, *parts or [layer.scales], **settings, dtype=mx.float32)
            values[f"{name}.weight"] = np.array(decoded)
    return values


def by_compressed_tensors(source, out, scheme, *, fused_scales=True):
    """`scheme` is the name of one of its presets, or the settings of the weights."""
    import transformers
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto").requires_grad_(False)
    if isinstance(scheme, str):
        scheme = ct.preset_name_to_scheme(scheme, ["Linear"])
    else:
        scheme = ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**scheme))
    ct.apply_quantization_config(network, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    layers = {name: each for name, each in network.named_modules() if hasattr(each, "weight_scale")}
    largest, values = max(each.weight.abs().max() for each in layers.values()), {}
    for layer in layers.values():
        if hasattr(layer, "weight_global_scale"):
            peak = largest if fused_scales else layer.weight.abs().max()
            layer.weight_global_scale.data = generate_gparam(-peak, peak)
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        tiles = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        whole = getattr(layer, "weight_global_scale", None)
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, whole)
        for key, value in (("weight_scale", scale), ("weight_zero_point", zero)):
            if hasattr(layer, key):
                getattr(layer, key).copy_(value.reshape(getattr(layer, key).shape))
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    changed_copy(source, out, lambda tensors: (tensors.clear(), tensors.update(network.state_dict())))
    compressor.update_config(out)
    compressor.decompress_model(network)
    for name, layer in layers.items():
        values[f"{name}.weight"] = layer.weight.float().numpy()
    return values


def words(codes, bits):
    """Packs each row's codes into int32, the lowest bit first."""
    stream = (np.asarray(codes, np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    return torch.tensor(np.packbits(stream.reshape(len(codes), -1), axis=1, bitorder="little").view("<i4"))


def rounded(weight, bits, groups, inputs=None, order=None):
    """Returns codes, zeros and scales. With `inputs`, each column's error is fed into the later ones, as GPTQ does."""
    weight, top = weight.double().numpy().copy(), 2**bits - 1
    tiles = [weight[:, groups == each] for each in range(groups.max() + 1)]
    low, high = (np.stack([end(each, axis=1, initial=0) for each in tiles], axis=1) for end in (np.min, np.max))
    scales = ((high - low) / top).astype(np.float16)
    zeros, codes = np.clip(np.round(-low / scales), 0, top), np.zeros(weight.shape)
    order = np.arange(weight.shape[1]) if order is None else order
    hessian = np.eye(len(order)) if inputs is None else inputs[:, order].T @ inputs[:, order]
    feedback = np.linalg.cholesky(np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(len(order)))).T
    for turn, column in enumerate(order):
        scale, zero = scales[:, groups[column]], zeros[:, groups[column]]
        codes[:, column] = np.clip(np.round(weight[:, column] / scale) + zero, 0, top)
        error = weight[:, column] - (codes[:, column] - zero) * scale
        weight[:, order[turn:]] -= np.outer(error / feedback[turn, turn], feedback[turn, turn:])
    return codes, zeros, scales


def as_gptq(source, out, bits=4, layout="gptq", *, reordered=False, feedback=False, awq_order=AWQ_ORDER):
    """Follows the layouts of GPTQModel, or for the `layout` "gemm", that of AutoAWQ."""
    random, values = np.random.default_rng(0), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            stem, width = name.removesuffix("weight"), tensors[name].shape[1]
            order = random.permutation(width) if reordered else np.arange(width)
            groups = np.argsort(order) // 32
            inputs = random.normal(size=(2 * width, width)) if feedback else None
            codes, zeros, scales = rounded(tensors.pop(name), bits, groups, inputs, order)
            values[name] = ((codes - zeros[:, groups]) * scales[:, groups]).astype(np.float32)
            tensors[f"{stem}scales"] = torch.tensor(scales.T)
            if layout == "gemm":
                for key, each in (("qweight", codes), ("qzeros", zeros)):
                    tensors[stem + key] = words(each.T.reshape(-1, 8)[:, awq_order].reshape(each.T.shape), bits)
                continue
            tensors[f"{stem}qweight"], tensors[f"{stem}g_idx"] = words(codes, bits).T, torch.tensor(groups).int()
            tensors[f"{stem}qzeros"] = words(zeros.T, bits)
            tensors.setdefault(f"{stem}bias", torch.zeros(len(codes), dtype=torch.float16))
            if layout == "gptq" and bits == 3:
                tensors[f"{stem}qzeros"] = words((zeros.T - 1) % 8, bits)
            elif layout == "gptq":
                tensors[f"{stem}qzeros"] -= words(np.ones(zeros.T.shape), bits)

    changed_copy(source, out, pack)
    named = {"quant_method": "awq", "version": layout} if layout == "gemm" else {"checkpoint_format": layout}
    edit_json(out / "config.json", quantization_config={"quant_method": "gptq", "bits": bits, "group_size": 32} | named)
    return values


def fold_channel_scales(tensors):
    """Moves a random scale for each channel between neighbouring weights of each block, as AWQ does."""
    generator = torch.Generator().manual_seed(0)
    folds = {
        "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attn.v_proj": ("self_attn.o_proj",),
        "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.up_proj": ("mlp.down_proj",),
    }
    for block in sorted({name.rsplit(".", 2)[0] for name in tensors if name.endswith("input_layernorm.weight")}):
        for maker, users in folds.items():
            scales = torch.randn(len(tensors[f"{block}.{maker}.weight"]), generator=generator).mul(0.4).exp()
            if len(scales) != tensors[f"{block}.{users[0]}.weight"].shape[1]:
                continue
            for name in tensors.keys() & {f"{block}.{maker}.weight", f"{block}.{maker}.bias"}:
                tensors[name].div_(scales.reshape(-1, *[1] * (tensors[name].ndim - 1)))
            for user in users:
                tensors[f"{block}.{user}.weight"].mul_(scales)


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    keys = config.keys() & {"quantization", "quantization_config"}
    edit_json(folder / "config.json", **{key: config[key] | changes for key in keys})
