"""What `transformers` makes of a tokenizer's folder, without that library.

`resolution` turns the tokenizer's file and its `side_files` into one `tokenizer.json`, by the rules
of the folder's class among the `classes`. `tokenizer_json` reads and builds such a file, and
`sentencepiece_json` makes one from a SentencePiece model.
"""
