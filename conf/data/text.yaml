_target_: examples.mingpt.data.TextData
path: null  # a text file; by default Python's language reference
encoding: utf-8  # for a file with no byte order mark
block_size: ${model.block_size}
batch_size: 8  # for each replica
max_val_chars: 32768
num_workers: 0
