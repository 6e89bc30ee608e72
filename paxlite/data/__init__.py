"""From files to batches.

`files` finds them, with `tfds`, and leaves out the `not_data`. `kinds` says what each one is.
`readers` cuts them into documents, through `json_rows`, `tables` and `records`, by their `fields`.
`encoding` tokenises those with one of `tokenizers`, which `tokenizer_files` describe, and
conversations through `chat`; `token_files` hold tokens already.

`cache` keeps each file as one of `shards`, made of `stored_arrays`. `windows` cuts
the tokens into rows, with a `row_index` where they start at documents. `sources` shuffles them,
`mixture` mixes them from their `positions`, and `rows` puts them in batches. `dataset` holds the
settings, and joins all that up.
"""
