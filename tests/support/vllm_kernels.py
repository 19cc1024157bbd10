"""Plain torch in place of vLLM's C++ kernels for CPUs. `prepare_vllm.sh` appends this to its `_cpu_ops.py`."""

import torch


def _requests(indices, starts):
    """Each request's row in the batch, its row in vLLM's tables, and its tokens' span in the batch."""
    for row, request in enumerate(indices.tolist()):
        yield row, request, int(starts[row]), int(starts[row + 1])


def gather_block_table_cpu(table, out, indices, block_counts, _):
    for row, request in enumerate(indices.tolist()):
        count = int(block_counts[request])
        out[row, :count] = table[request, :count]


def compute_slot_mapping_cpu(table, slots, indices, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, request, start, end in _requests(indices, starts) if enabled else ():
        places = positions[start:end]
        slots[start:end] = table[request, places // block_size].long() * block_size + places % block_size


def prepare_prefill_inputs_cpu(ids, _, indices, starts, all_tokens, prompt_lengths, computed):
    for _, request, start, end in _requests(indices, starts):
        if (done := int(computed[request])) < int(prompt_lengths[request]):
            ids[start:end] = all_tokens[request, done : done + end - start]


def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, end in _requests(indices, starts):
        done = int(computed[request])
        lengths[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(ids, indices, last, starts, lengths, prompt_lengths, *_):
    for row, request, _, end in _requests(indices, starts):
        if int(lengths[row]) > int(prompt_lengths[request]):
            ids[end - 1] = last[request].flatten()[0]
    return (starts[1 : len(indices) + 1] - 1).long()


def post_update_cpu(indices, computed, last, _, tokens, sampled, rejected, starts, all_tokens, lengths):
    for row, request in enumerate(indices.tolist()):
        if request < 0:
            continue
        count, length = int(sampled[row]), int(lengths[request])
        if count:
            last[request], lengths[request] = tokens[row, count - 1], length + count
            all_tokens[request, length : length + count] = tokens[row, :count]
        computed[request] += (0 if starts is None else int(starts[row + 1] - starts[row])) - int(rejected[row])


def gumbel_sample_cpu(logits, indices, temperatures, seeds, positions, divide, *_):
    chosen = []
    for row, request in enumerate(indices.tolist()):
        temperature, scores = float(temperatures[request]), logits[row].float()
        if temperature:
            generator = torch.Generator().manual_seed((int(seeds[request]) * 1000003 + int(positions[row])) % 2**63)
            noise = torch.empty_like(scores).exponential_(generator=generator).log()
            scores = (scores / temperature if divide else scores) - noise
        chosen.append(int(scores.argmax()))
    return torch.tensor(chosen)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, _, **__):
    count, block_size = min(len(key), len(slots)), key_cache.shape[2]
    real = slots[:count] >= 0
    slots = slots[:count][real]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, :, slots % block_size] = new[:count][real]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for row, _, start, end in _requests(torch.arange(len(query_start_loc) - 1), query_start_loc):
        if end == start:
            continue
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        key, value = (x[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (key_cache, value_cache))
        mask = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], key, value, mask, scale=scale, enable_gqa=True
        )
        output[start:end] = mixed[0].transpose(0, 1)
