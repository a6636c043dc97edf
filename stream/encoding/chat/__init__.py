"""Turns a conversation into sequences in which each answer stands as a server would have the model write it.

A server renders the turns so far with the generation prompt, and the model writes one answer, through its stop token.
That prompt and answer are the answer's *own text*. Many templates print an answer differently once another follows, so
one rendering of a whole conversation may hold the own text of only its last answer.

Rendering every prompt would take quadratic time, and searching a rendering for the answers would be fooled by one that
repeats the question. So a template is studied on stand-ins, and real conversations are rendered as seldom as can be:

1. `outline` takes the texts out of a conversation, and `stand_ins` makes one like it with unique labels for texts.
2. `server` sees on a few such turns how an answer is prompted and ended, and whether its own text stays as it is
   within that of the next answer.
3. `planner` groups a conversation's answers into runs that stay. Each run needs one rendering.
4. `jinja.template` prints an invisible mark (| below) wherever a pass of its loop over the turns starts or ends, and
   `layout` notes how far from a mark each answer (in brackets) starts and ends:

       |<user>zq0qz<end>|<assistant>[zq1qz<end>]|   ->   |<user>Say hello<end>|<assistant>[hello<end>]|

5. `renderer` renders the runs. Where marks cannot be trusted, it renders each answer's real prompt instead.
6. `chat_tokenizer` tokenizes, and checks that each answer also has the very ids of its prompt before it.

`encoder` is the way in, and `model_templates` chooses each conversation's template. `forms` respells a conversation for
templates that need it, `reasoning` knows how that is marked, `weights` takes out what the data switches off, and
`long_chats` cuts a conversation that does not fit a bin.
"""
