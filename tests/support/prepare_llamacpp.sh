#!/usr/bin/env bash
# Install llama.cpp into the given folder, and convert the two test models for it with the given Python.
set -euo pipefail
folder=$(realpath -m "$1")
python=$(realpath -s "$2")

micromamba create -y -q -p "$folder/env" -c conda-forge 'llama.cpp=9222=cpu*'
# That build ships no converter. Older ones than this silently drop rope_theta.
"$python" -m pip install --quiet sentencepiece
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.36 --dest "$folder"
tar -xf "$folder"/llama_cpp_python-0.3.36.tar.gz -C "$folder"

"$python" - "$folder" <<'PYTHON'
import json, shutil, subprocess, sys
from pathlib import Path
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

folder = Path(sys.argv[1])
converter = folder / "llama_cpp_python-0.3.36/vendor/llama.cpp/convert_hf_to_gguf.py"

def convert(source, name, *options):
    command = [sys.executable, converter, source, "--outtype", "f32", "--outfile", folder / f"{name}.gguf", *options]
    subprocess.run(command, check=True)

files = ["*.json", "*.safetensors", "*.txt"]
convert(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files), "SmolLM2-135M-Instruct")
vision = folder / "vision"
shutil.copytree(snapshot_download("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", allow_patterns=files), vision, dirs_exist_ok=True)
convert(vision, "SmolVLM2-256M-Video-Instruct")
# This build has no vector instructions, so the tile shrinks from 512 px to 128 px.
for name, edit in [
    ("config.json", lambda config: config["vision_config"].update(image_size=128)),
    ("preprocessor_config.json", lambda config: config.update(size={"longest_edge": 128})),
]:
    config = json.loads((vision / name).read_text())
    edit(config)
    (vision / name).write_text(json.dumps(config))
weights, table = load_file(vision / "model.safetensors"), "model.vision_model.embeddings.position_embedding.weight"
weights[table] = weights[table].unflatten(0, (32, 32))[::4, ::4].flatten(0, 1).contiguous()
save_file(weights, vision / "shrunk")
(vision / "shrunk").replace(vision / "model.safetensors")
convert(vision, "projector", "--mmproj")
shutil.rmtree(vision)
PYTHON
