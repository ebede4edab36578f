# 0.82 M parameters. train.py takes vocab_size from the text.
_target_: examples.mingpt.model.GPT
block_size: 64
n_layer: 4
n_head: 4
n_embd: 128
dropout: 0.05
learning_rate: 2e-3
weight_decay: 0.1
warmup_steps: 30
