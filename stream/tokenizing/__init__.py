"""From text to token ids: the model's files, the engines, and the stage that applies them."""
