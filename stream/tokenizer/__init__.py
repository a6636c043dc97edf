"""A model's tokenizer: its files, its engines, and where its tokens lie in a text.

`model_files` and `template_files` find what a model stores, with `hub` and `other_formats` behind them. `tokenizer`
loads the `definition`, with its `declared_tokens`, into one of the `engines`. The encoders use `text_ends`,
`control_tokens` and `masks` on the loaded tokenizer.
"""
