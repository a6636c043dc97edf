"""Makes a `Chat` in OpenAI's form, however the turns were stored.

`turn_reader` has `turn_splitter` take each stored turn apart, and `replies` join the answers that follow each other.
`chat_maker` then adds what stands beside the turns, ties `tool_results` to their calls, and gathers the `tool_lists`.
"""
