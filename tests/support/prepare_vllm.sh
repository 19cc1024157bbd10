#!/usr/bin/env bash
# Install vLLM's own wheel into the given folder, with the given Python, so that it runs on a CPU.
# The wheel has kernels only for CUDA, so plain torch takes their place. Its API, templates, scheduler and logprobs stay.
set -euo pipefail
folder=$(realpath -m "$1")
python=$(realpath -s "$2")
here=$(dirname "$(realpath "$0")")
install() { "$python" -m uv pip install --quiet --python "$folder/bin/python" "$@"; }

"$python" -m uv venv --quiet --clear --python "$python" "$folder"
install --no-deps vllm==0.36.0
package=$(echo "$folder"/lib/python*/site-packages/vllm)
for_gpus='torch|PyNv|flashinfer|tilelang|nvidia|quack|tokenspeed|humming|instanttensor|fastsafetensors|extra =='
sed -n 's/^Requires-Dist: //p' "$package"-*.dist-info/METADATA | grep -Ev "$for_gpus" > "$folder/requirements.txt"
"$python" -m uv pip freeze --quiet --python "$python" | grep -E '^(torch|torchvision|num2words)==' >> "$folder/requirements.txt"
install --requirement "$folder/requirements.txt"

# Each file is replaced, never written in place, since uv links it to its cache.
sed -i "\$r $here/vllm_kernels.py" "$package/_cpu_ops.py"
sed -i -e 's/== CpuArchEnum.X86 and not HAS_TRITON:/is None:/' \
    -e 's/return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86/return True/' "$package/platforms/cpu.py"
sed -i '/init_cpu_memory_env/d' "$package/v1/worker/cpu_worker.py"
sed -i 's/^    if layer.weight.is_meta:/    if True:/' "$package/model_executor/layers/utils.py"
