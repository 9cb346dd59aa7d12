"""Makes auto-round's GGUF of granite-4.0-350m loadable, and changes none of its weights.

    python benchmarks/mend_auto_round.py AUTO_ROUND.gguf SOUND.gguf OUT.gguf

auto-round 0.16.1 writes this model's attention layers as recurrent ones. So its tensors are put under the metadata of
a sound GGUF of the same model, and the rows of queries and keys in the order that llama.cpp rotates.
"""

import argparse

import gguf
import numpy as np


def in_rotated_pairs(rows, head_size):
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[1])
    return np.ascontiguousarray(halves.swapaxes(1, 2).reshape(rows.shape))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("sound")
    parser.add_argument("out")
    args = parser.parse_args()

    fields = gguf.GGUFReader(args.sound).fields
    architecture = fields["general.architecture"].contents()
    head_size = fields[f"{architecture}.rope.dimension_count"].contents()
    writer = gguf.GGUFWriter(args.out, architecture)
    for name, field in fields.items():
        if not name.startswith(("GGUF.", "general.", "trimtab.")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in gguf.GGUFReader(args.file).tensors:
        is_rotated = tensor.name.endswith(("attn_q.weight", "attn_k.weight"))
        rows = in_rotated_pairs(tensor.data, head_size) if is_rotated else tensor.data
        writer.add_tensor(tensor.name, rows, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
