"""Small models with random weights, in the file layouts of pathology encoders."""

import json

import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
HIBOU_WIDTH = 24


def randomize_parameters(network):
    """Make every parameter matter. Layer scales and register tokens start near zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return network.eval()


def save_timm_model(directory, architecture, stored_arguments, loading_arguments, num_classes=0):
    """Save a reduced model, whose config lacks `loading_arguments`, and return the network."""
    stored_arguments = {"depth": 1, "embed_dim": 48, "num_heads": 2} | stored_arguments
    network = timm.create_model(
        architecture, num_classes=num_classes, **stored_arguments | loading_arguments
    )
    directory.mkdir(exist_ok=True)
    torch.save(randomize_parameters(network).state_dict(), directory / "pytorch_model.bin")
    data_config = {"input_size": [3, 224, 224], "fixed_input_size": True, "classifier": "head"}
    config = {
        "architecture": architecture,
        "num_classes": num_classes,
        "model_args": stored_arguments,
        "pretrained_cfg": data_config,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return network


def save_hibou(directory):
    """Save a DINOv2 with registers under the names of Hibou's files, and return its tensors."""
    width = HIBOU_WIDTH
    hidden_width = (int(4 * width * 2 / 3) + 7) // 8 * 8
    layer = "encoder.layer.0"
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.register_tokens": (1, 4, width),
        "embeddings.position_embeddings": (1, 257, width),
        f"{layer}.layer_scale1.lambda1": (width,),
        f"{layer}.layer_scale2.lambda1": (width,),
    }
    weight_shapes = {
        "embeddings.patch_embeddings.projection": (width, 3, 14, 14),
        **{f"{layer}.attention.attention.{n}": (width, width) for n in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (width, width),
        f"{layer}.mlp.weights_in": (2 * hidden_width, width),
        f"{layer}.mlp.weights_out": (width, hidden_width),
        **dict.fromkeys((f"{layer}.norm1", f"{layer}.norm2", "layernorm"), (width,)),
    }
    for name, shape in weight_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["Dinov2ModelWithRegisters"],
        "auto_map": {"AutoModel": "modeling_dinov2.Dinov2ModelWithRegisters"},
        "model_type": "dinov2",
        "hidden_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_register_tokens": 4,
        "image_size": 224,
        "patch_size": 14,
        "use_swiglu_ffn": True,
    }
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "modeling_dinov2.py").write_text("raise SystemExit('Remote code was run.')")
    return tensors


def compute_hibou_embeddings(tensors, images):
    """Compute the normalised class token of the result of `save_hibou`, without transformers."""

    def get_parameters(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    def normalize(tokens, name):
        return functional.layer_norm(tokens, (HIBOU_WIDTH,), *get_parameters(name), eps=1e-6)

    def project(tokens, name):
        return functional.linear(tokens, *get_parameters(f"encoder.layer.0.{name}"))

    projection = get_parameters("embeddings.patch_embeddings.projection")
    patches = functional.conv2d(images, *projection, stride=14).flatten(2).mT
    class_token = tensors["embeddings.cls_token"].expand(len(images), -1, -1)
    registers = tensors["embeddings.register_tokens"].expand(len(images), -1, -1)
    tokens = torch.cat([class_token, patches], 1) + tensors["embeddings.position_embeddings"]
    tokens = torch.cat([tokens[:, :1], registers, tokens[:, 1:]], 1)
    normalized = normalize(tokens, "encoder.layer.0.norm1")
    heads = [project(normalized, f"attention.attention.{n}") for n in ("query", "key", "value")]
    attended = project(functional.scaled_dot_product_attention(*heads), "attention.output.dense")
    tokens = tokens + attended * tensors["encoder.layer.0.layer_scale1.lambda1"]
    gate, value = project(normalize(tokens, "encoder.layer.0.norm2"), "mlp.weights_in").chunk(2, -1)
    mixed = project(functional.silu(gate) * value, "mlp.weights_out")
    tokens = tokens + mixed * tensors["encoder.layer.0.layer_scale2.lambda1"]
    return normalize(tokens, "layernorm")[:, 0]
