"""Makes a sharded checkpoint loadable with `from_pretrained`: python -m common.consolidate OUTPUT_DIR/checkpoint-N"""

import argparse
from pathlib import Path

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from common.base import UsageError
from common.base.files import move_files, settle, staging
from common.run.checkpoint.manifest import verified_manifest
from common.run.checkpoint.state_files import StateFiles
from common.run.export import merge_adapter, save_model
from common.run.launch import exit_codes


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the weights are added to this folder, which stays resumable")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the code that comes with the model")
    args = parser.parse_args(argv)
    with exit_codes():
        if not args.checkpoint.is_dir():
            raise UsageError(f"There is no folder {args.checkpoint}. Give a run's checkpoint-N.")
        manifest = verified_manifest(args.checkpoint)
        if manifest["shards"] > 1:
            model = _empty_model(args.checkpoint, manifest["model_class"], args.trust_remote_code)
            files, scale = StateFiles(args.checkpoint), manifest["adapter_scale"]
            names = [name for name in files.names("weight") if scale is None or ".lora_" not in name]
            dtype = files.whole(f"weight/{names[0]}").dtype
            state = dict(merge_adapter(n, lambda n: files.whole(f"weight/{n}"), model, scale, dtype) for n in names)
            model.export_files = {"config.json": (args.checkpoint / "config.json").read_bytes()}
            state |= {name: files.whole(f"buffer/{name}") for name in files.names("buffer")}
            with staging(args.checkpoint, "the-model") as scratch:
                save_model(model, state, scratch)
                for path in [path for path in scratch.iterdir() if path.name in manifest["files"]]:
                    path.unlink()  # the checkpoint's own copy has a checksum
                settle(scratch)
                move_files(scratch, args.checkpoint)
        print(f"{args.checkpoint} loads with from_pretrained.")


def _empty_model(checkpoint: Path, class_name: str, trust_remote_code: bool) -> transformers.PreTrainedModel:
    settings, _ = transformers.PreTrainedConfig.get_config_dict(checkpoint)
    remote = [path for path in settings.get("auto_map", {}).values() if str(path).endswith(f".{class_name}")]
    if remote and trust_remote_code:
        model_class = get_class_from_dynamic_module(remote[0], checkpoint)
    elif hasattr(transformers, class_name):
        model_class = getattr(transformers, class_name)
    else:
        raise UsageError(f"{class_name} comes with its own code. If you trust it, pass --trust_remote_code.")
    with torch.device("meta"):
        return model_class(transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=trust_remote_code))


if __name__ == "__main__":
    main()
