"""Fine-tunes a pretrained language model from Hugging Face through the loss of a replica."""
