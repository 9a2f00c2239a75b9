"""Small encoders with random weights."""

import json


def save_encoder(directory, architecture="test_resnet", seed=0, **model_arguments):
    """Save a randomly initialized timm model in `directory` and return `directory`."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    network = timm.create_model(architecture, **model_arguments)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(network.state_dict(), directory / "model.safetensors")
    pretrained_config = {
        key: value
        for key, value in network.pretrained_cfg.items()
        if key not in ("url", "hf_hub_id")
    }
    (directory / "config.json").write_text(
        json.dumps(
            {
                "architecture": architecture,
                "pretrained_cfg": pretrained_config,
                "model_args": model_arguments,
            }
        )
    )
    return directory
